"""Requests to a server or to the local store, with retries and typed errors."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from layerdiff_client.errors import (
    AuthenticationError,
    NotFoundError,
    RefusedError,
    ServerError,
    UnreachableError,
)
from layerdiff_client.extras import explain_missing_extra
from layerdiff_client.hiding import hidden_body
from layerdiff_core.config import connection
from layerdiff_core.errors import ConfigurationError
from layerdiff_core.format.frame import FrameKey
from layerdiff_core.models.api import FrameEntry, Page, Problem, Receipt

PAGE_SIZE = 1000
_ATTEMPTS = 5
_LONGEST_PAUSE = 30.0
_PASSING = (429, 502, 503, 504)

_Model = TypeVar("_Model", bound=BaseModel)


class Rest:
    """Paths are relative to /api/v1. Keyword arguments are query parameters, left out if None."""

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        project: str | None = None,
        timeout: float = 300,
        store: Path | None = None,
    ) -> None:
        """With no `server` it opens the local store, or the folder `store` in its place."""
        self.project = project
        self._token = token
        if server:
            address = connection.Address.parse(server)
            self.server: str | None = str(address)
            self._headers = connection.request_headers(token)
            self._http = open_http(address, timeout)
            return
        self.server, self._headers = None, {}
        with explain_missing_extra("The local store", " Or set LAYERDIFF_SERVER to use a server."):
            # The server's package registers this, so that the client need not import the server.
            self._http = entry_points(group="layerdiff.stores")["local"].load()(directory=store)

    def close(self) -> None:
        self._http.close()

    def check_can_ingest(self) -> None:
        """Raises unless the server is there and takes frames with this token. Stores nothing."""
        with suppress(RefusedError):  # an empty frame is refused only once the token has passed
            self.send_frame(b"")

    def send_frame(self, data: bytes) -> None:
        self.call(Receipt, "POST", "/frames", data, project=None)  # a frame names its own project

    def frame_keys(self, run: str, **query: Any) -> list[FrameKey]:
        entries = self.items(Page[FrameEntry], f"{run_path(run)}/frames", **query)
        return list(dict.fromkeys(FrameKey(entry.stream, entry.seq) for entry in entries))

    def read_frame(self, run: str, key: tuple[str, int], **query: Any) -> bytes:
        return self.read("GET", f"{run_path(run)}/frames/{key[0]}/{key[1]}", **query)

    def call(
        self, result: type[_Model], method: str, path: str, body: Any = None, /, **query: Any
    ) -> _Model:
        data = self.read(method, path, body, **query)
        try:
            return result.model_validate_json(data)
        except ValidationError:
            raise ServerError(
                f"The answer from {self.server or 'the local store'} is not one that this "
                "layerdiff understands. Check LAYERDIFF_SERVER, and that the versions match."
            ) from None

    def items(self, page: type[Page[_Model]], path: str, /, **query: Any) -> Iterator[_Model]:
        offset = 0
        while True:
            part = self.call(page, "GET", path, limit=PAGE_SIZE, offset=offset, **query)
            yield from part.items
            offset += len(part.items)
            if not part.items or offset >= part.total:
                return

    def read(self, method: str, path: str, body: Any = None, /, **query: Any) -> bytes:
        with self.stream(method, path, body, **query) as response:
            return response.read()

    @contextmanager
    def stream(
        self, method: str, path: str, body: Any = None, /, **query: Any
    ) -> Iterator[httpx.Response]:
        """`body` is a model, bytes, or a function that gives the body's chunks for each attempt."""
        if method == "POST" and path in ("/frames", "/import"):
            body = hidden_body(path, body)
        query = {"project": self.project, **query}
        query = {key: value for key, value in query.items() if value is not None}
        try:
            with closing(self._send(method, path, body, query)) as response:
                if not response.is_success:
                    response.read()
                    raise self._error(response)
                yield response
        except httpx.HTTPError as error:
            cause = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
            raise UnreachableError(
                f"No answer from {self.server or 'the local store'} ({cause}). "
                "Check LAYERDIFF_SERVER, and that `layerdiff serve` is running there."
            ) from None

    def _send(self, method: str, path: str, body: Any, query: dict[str, Any]) -> httpx.Response:
        media_type = "application/octet-stream"
        if isinstance(body, BaseModel):
            media_type, body = "application/json", body.model_dump_json(exclude_unset=True).encode()
        headers = self._headers if body is None else {**self._headers, "Content-Type": media_type}
        attempt = 0
        while True:
            attempt += 1
            content = body() if callable(body) else body
            request = self._http.build_request(
                method, connection.API + path, params=query, content=content, headers=headers
            )
            response = self._http.send(request, stream=True)
            pause = connection.retry_after(response.headers.get("Retry-After")) or 0.1 * 2**attempt
            is_last = attempt == _ATTEMPTS or pause > _LONGEST_PAUSE
            if response.status_code not in _PASSING or is_last:
                return response
            response.close()
            time.sleep(pause)

    def _error(self, response: httpx.Response) -> ServerError:
        status = response.status_code
        reason = connection.detail(status, response.content, self._token)
        if status == 401 and not self._token:
            return AuthenticationError(f"{self.server} needs a token. Set LAYERDIFF_TOKEN.", status)
        if status in (401, 403):
            return AuthenticationError(f"{reason} Check LAYERDIFF_TOKEN.", status)
        try:
            code = Problem.model_validate_json(response.content).code
            ours = status != 404 or code == "not_found"  # any server may lack a route
        except ValidationError:
            ours = False
        if response.is_server_error or status in (408, 429):
            return ServerError(reason, status)
        if not ours and status != 413:
            return ServerError(
                f"{self.server} answered {status} to {response.request.url.path}. Check that "
                "LAYERDIFF_SERVER is the server's full address, with its scheme and path prefix.",
                status,
            )
        return (NotFoundError if status == 404 else RefusedError)(reason, status)


def run_path(run: str) -> str:
    # A name such as ".." must not be read as part of the path.
    return "/runs/" + quote(run, safe="", errors="replace").replace(".", "%2E")


def open_http(address: connection.Address, timeout: float) -> httpx.Client:
    try:
        # A transport of our own keeps HTTP_PROXY out. Plain HTTP needs no certificates loaded.
        direct = address.is_loopback and httpx.HTTPTransport(verify=address.scheme == "https")
        return httpx.Client(
            base_url=str(address),
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            transport=direct or None,
        )
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        raise ConfigurationError(
            f"No connection to {address} can be set up ({type(error).__name__}). "
            "Check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE."
        ) from None
