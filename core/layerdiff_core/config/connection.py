"""HTTP details that the client and the agent's sender share. The agent must not import httpx."""

import ipaddress
import json
import math
import time
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from layerdiff_core import __version__
from layerdiff_core.errors import ConfigurationError

API = "/api/v1"


class Address(NamedTuple):
    """A server's root. It keeps no password or query, so it is safe to print."""

    scheme: str
    host: str
    port: int | None
    prefix: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        """From `host:port`, a URL with a path prefix, or a pasted login link."""
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            host = (parts.hostname or "").encode("idna").decode()
            prefix = quote(parts.path.rstrip("/").removesuffix(API), safe="/%")
            is_host = host and host.isprintable() and " " not in host
            if parts.scheme in ("http", "https") and is_host:
                return cls(parts.scheme, host, parts.port, prefix)
        except ValueError:
            pass
        # The value is not repeated: it may hold a token.
        raise ConfigurationError(
            "The server's address is not an http or https URL. "
            "Write it as LAYERDIFF_SERVER=http://host:8470."
        )

    @classmethod
    def of_listener(cls, host: str, port: int, prefix: str = "") -> "Address":
        """Where this machine reaches a socket that is bound to `host`."""
        return cls("http", {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port, prefix)

    @property
    def is_loopback(self) -> bool:
        """Such an address is never reached through a proxy."""
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost" or self.host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port is None else f":{self.port}"
        return f"{self.scheme}://{host}{port}{self.prefix}"


def request_headers(token: str | None) -> dict[str, str]:
    headers = {"User-Agent": f"layerdiff/{__version__}"}
    if not token:
        return headers
    if not (token.isascii() and token.isprintable()):
        # The HTTP library would refuse it too, and quote it in the message.
        raise ConfigurationError(
            "The token holds a line break or a character outside ASCII. "
            "Copy it into LAYERDIFF_TOKEN again."
        )
    return {**headers, "Authorization": f"Bearer {token.strip()}"}


def detail(status: int, body: bytes, token: str | None) -> str:
    """The server's reason for an error, safe to print."""
    try:
        reason = json.loads(body)["detail"]
    except (ValueError, KeyError, TypeError, RecursionError):
        reason = None
    if not isinstance(reason, str):
        return f"The server answered {status} {responses.get(status, '')}".strip() + "."
    # A proxy may echo the request. A very short token would match ordinary words.
    return (reason.replace(token, "<token>") if token and len(token) > 7 else reason)[:2000]


def retry_after(header: str | None) -> float | None:
    """The pause that a Retry-After header asks for, in seconds."""
    if not header:
        return None
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (TypeError, ValueError, OverflowError):
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None
