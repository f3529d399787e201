"""Limits on the memory and time that requests can take. Beyond them, a request is refused."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerdiff_core.format import limits
from layerdiff_server.api.web.problems import answer_error
from layerdiff_server.errors import OverloadedError, SlowBodyError, TooLargeError

JSON_BYTES = 1 << 20
IMPORT_BYTES = 1 << 40  # goes to disk, not to memory
REPORT_BYTES = 64 << 20
OPEN_REQUESTS = 512
INGEST_REQUESTS = 128
INGEST_BYTES = 2 * limits.FRAME_BYTES
IMPORT_REQUESTS = 4
SILENCE_SECONDS = 60
_DECODING_THREADS = 4  # a decoded frame takes about as much memory again as its bytes

_BODY_LIMITS = {
    "/api/v1/frames": limits.FRAME_BYTES,
    "/api/v1/import": IMPORT_BYTES,
    "/api/v1/reports": REPORT_BYTES,
}


class Budget:
    """A quantity that requests borrow. Used from the event loop only, so it needs no lock."""

    def __init__(self, size: int, what: str) -> None:
        self._free, self._what = size, what

    @contextmanager
    def borrow(self, amount: int = 1) -> Iterator[None]:
        if amount > self._free:
            raise OverloadedError(f"The server has too many {self._what} in hand. Try again soon.")
        self._free -= amount
        try:
            yield
        finally:
            self._free += amount


class IngestBudgets:
    def __init__(self) -> None:
        self.requests = Budget(INGEST_REQUESTS, "frames")
        self.bytes = Budget(INGEST_BYTES, "bytes of frames")
        self.imports = Budget(IMPORT_REQUESTS, "imports")
        self.threads = anyio.CapacityLimiter(_DECODING_THREADS)


class Guards:
    """Limits the open requests, and each body's size and pauses."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._requests = Budget(OPEN_REQUESTS, "requests")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == f"{scope['root_path']}/healthz":
            return await self.app(scope, receive, send)
        request = Request(scope)
        limit = _BODY_LIMITS.get(scope["path"].removeprefix(scope["root_path"]), JSON_BYTES)
        try:
            _check_size(declared_size(request) or 0, limit)
            with self._requests.borrow():
                return await self.app(scope, _bounded(receive, limit), send)
        except (OverloadedError, TooLargeError) as error:
            return await answer_error(request, error)(scope, receive, send)


def declared_size(request: Request) -> int | None:
    text = request.headers.get("content-length", "")
    is_number = text.isascii() and text.isdigit() and len(text) < 30
    return int(text) if is_number and "transfer-encoding" not in request.headers else None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"The body is larger than this route's limit of {limit} bytes.")


def _bounded(receive: Receive, limit: int) -> Receive:
    size, ended = 0, False

    async def bounded() -> Message:
        nonlocal size, ended
        with anyio.move_on_after(None if ended else SILENCE_SECONDS):
            message = await receive()
            size += len(message.get("body", b""))
            ended = not message.get("more_body")
            _check_size(size, limit)
            return message
        raise SlowBodyError(f"The body stalled for {SILENCE_SECONDS} s. Send it again.")

    return bounded
