"""The REST client."""

from typing import TYPE_CHECKING

from layerdiff_client.errors import (
    AuthenticationError,
    NotFoundError,
    RefusedError,
    ServerError,
    UnreachableError,
)
from layerdiff_core.errors import ConfigurationError, LayerdiffError

if TYPE_CHECKING:
    from layerdiff_client.client import Client

__all__ = [
    "AuthenticationError",
    "Client",
    "ConfigurationError",
    "LayerdiffError",
    "NotFoundError",
    "RefusedError",
    "ServerError",
    "UnreachableError",
]


def __getattr__(name: str) -> object:
    # httpx and the report's models are most of the start-up time of `layerdiff --help`.
    if name == "Client":
        from layerdiff_client.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
