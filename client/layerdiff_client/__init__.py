"""The REST client and the command line."""
