"""What the client raises. All of it descends from `LayerdiffError`."""

from layerdiff_core.errors import LayerdiffError


class UnreachableError(LayerdiffError):
    """No complete answer came from the server."""


class ServerError(LayerdiffError):
    """The server answered with an error."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


class AuthenticationError(ServerError):
    """The token is missing or unknown, or lacks the scope or the project."""


class NotFoundError(ServerError):
    """No such run, baseline or tensor."""


class RefusedError(ServerError):
    """The request itself is at fault, so repeating it will not help."""
