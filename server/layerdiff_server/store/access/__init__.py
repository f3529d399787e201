"""The tokens and sessions that open the store."""
