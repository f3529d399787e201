"""HTTP on the standard library alone.

httpx would disturb the host. It logs each request at INFO, the level at which engines log, and
importing it imports rich, which draws from the global random state that the host has seeded.
"""

import base64
import ssl
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPMessage, HTTPSConnection
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

from layerdiff_core.config.connection import Address

_CONNECT_SECONDS = 5.0
_CHUNK_BYTES = 256 << 10  # the timeout applies to each, so a large frame may take a slow link
_REPLY_BYTES = 1 << 20


class NoConnectionError(OSError):
    pass


class Reply(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes


class Wire:
    """Each request has a connection of its own, so a forked child inherits none."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._tls: ssl.SSLContext | None = None
        self._proxy: Address | None = None
        self._proxy_headers: dict[str, str] = {}
        proxies = getproxies_environment()
        proxy = proxies.get(address.scheme) or proxies.get("all") or ""
        proxy = proxy if "://" in proxy or not proxy else f"http://{proxy}"
        direct = address.is_loopback or not proxy.startswith("http://")
        if not direct and not proxy_bypass(f"{address.host}:{address.port or ''}"):
            self._proxy = Address.parse(proxy)
            if login := urlsplit(proxy).netloc.rpartition("@")[0]:
                encoded = base64.b64encode(unquote(login).encode()).decode()
                self._proxy_headers = {"Proxy-Authorization": f"Basic {encoded}"}

    def request(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: bytes | memoryview,
        timeout: float,
    ) -> Reply:
        """Raises `OSError` or `HTTPException` if no whole answer comes."""
        target = self._address.prefix + path
        if self._proxy and self._address.scheme == "http":
            target, headers = f"{self._address}{path}", {**headers, **self._proxy_headers}
        view = memoryview(body)
        chunks = (view[at : at + _CHUNK_BYTES] for at in range(0, len(body), _CHUNK_BYTES))
        headers = {**headers, "Content-Length": str(len(body)), "Connection": "close"}
        with closing(self._connect(timeout)) as connection:
            # A server may refuse a frame and hang up before it has all been sent.
            with suppress(ConnectionError, ssl.SSLEOFError):
                connection.request(method, target, chunks, headers)
            with connection.getresponse() as response:
                return Reply(response.status, response.headers, response.read(_REPLY_BYTES))

    def _connect(self, timeout: float) -> HTTPConnection:
        first_hop, patience = self._proxy or self._address, min(timeout, _CONNECT_SECONDS)
        if self._address.scheme == "http":
            connection = HTTPConnection(first_hop.host, _port(first_hop), patience)
        else:
            connection = HTTPSConnection(
                first_hop.host, _port(first_hop), timeout=patience, context=self._context()
            )
            if self._proxy:
                connection.set_tunnel(self._address.host, _port(self._address), self._proxy_headers)
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            raise NoConnectionError(error.strerror or str(error)) from None
        connection.sock.settimeout(timeout)
        return connection

    def _context(self) -> ssl.SSLContext:
        """The system's authorities or SSL_CERT_FILE, and those that the client trusts."""
        if self._tls is None:
            self._tls = ssl.create_default_context()
            with suppress(ImportError, OSError):
                import certifi

                self._tls.load_verify_locations(certifi.where())
        return self._tls


def _port(address: Address) -> int:
    return address.port or (443 if address.scheme == "https" else 80)
