"""Formats, sketch algebra and report models shared by the agent, the client and the server."""

__version__ = "0.1.0"
