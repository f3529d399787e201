"""The typed bodies that the agent, the server and the client exchange."""
