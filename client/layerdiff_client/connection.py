"""HTTP details that the client and the agent's sender share."""

import ipaddress
import math
import time
from email.utils import parsedate_to_datetime

import httpx

from layerdiff_client.errors import ConfigurationError
from layerdiff_core import __version__

API = "/api/v1"


def server_url(text: str) -> httpx.URL:
    """The server's root, from `host:port`, a URL with a path prefix, or a pasted login link."""
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 1 << 16
    except (httpx.InvalidURL, ValueError):
        valid = False
    if not valid or " " in text:
        # The value is not repeated: it may hold a token.
        raise ConfigurationError(
            "The server's address is not an http or https URL. "
            "Write it as LAYERDIFF_SERVER=http://host:8470."
        )
    path = url.path.rstrip("/").removesuffix(API)
    # A user name in the URL would replace the bearer token with basic authentication.
    return httpx.URL(scheme=url.scheme, host=url.host, port=url.port, path=path or "/")


def open_http(url: httpx.URL, timeout: httpx.Timeout) -> httpx.Client:
    transport = None
    if _is_loopback(url.host):
        # A transport of our own keeps HTTP_PROXY out. Plain HTTP needs no certificates loaded.
        transport = httpx.HTTPTransport(verify=url.scheme == "https")
    headers = {"User-Agent": f"layerdiff/{__version__}"}
    try:
        return httpx.Client(base_url=url, timeout=timeout, transport=transport, headers=headers)
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        raise ConfigurationError(
            f"No connection to {shown(url)} can be set up ({type(error).__name__}). "
            "Check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE."
        ) from None


def authorization(token: str | None) -> dict[str, str]:
    if not token:
        return {}
    if not (token.isascii() and token.isprintable()):
        # httpx would refuse it too, and quote it in the message.
        raise ConfigurationError(
            "The token holds a line break or a character outside ASCII. "
            "Copy it into LAYERDIFF_TOKEN again."
        )
    return {"Authorization": f"Bearer {token.strip()}"}


def shown(url: httpx.URL) -> str:
    return str(url).rstrip("/")


def detail(response: httpx.Response, token: str | None) -> str:
    """The server's reason for an error, safe to print."""
    try:
        reason = response.json()["detail"]
    except (ValueError, KeyError, TypeError, RecursionError):
        reason = None
    if not isinstance(reason, str):
        status = f"{response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
        return f"The server answered {status.strip()}."
    # A proxy may echo the request. A very short token would match ordinary words.
    return (reason.replace(token, "<token>") if token and len(token) > 7 else reason)[:2000]


def retry_after(response: httpx.Response) -> float | None:
    """The pause that the server asks for, in seconds."""
    value = response.headers.get("Retry-After", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except (TypeError, ValueError, OverflowError):
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
