"""The verbs of the command line that need the server package."""
