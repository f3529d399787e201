"""Projects, runs and their frames."""
