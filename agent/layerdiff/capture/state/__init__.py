"""State that all of the agent shares. This file imports nothing: it loads before torch."""
