"""The API on the local store, in this process, so that commands need no running server."""

import asyncio
import queue
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import httpx
from starlette.types import ASGIApp, Message

from layerdiff_server.app import create_app
from layerdiff_server.services import Services
from layerdiff_server.store.store import Store


def local_client(store: Store | None = None, directory: Path | None = None) -> httpx.Client:
    """Whoever can open the store's files is its admin. Closing the client closes the store."""
    store = store or (Store.open(directory) if directory else Store.from_environment())
    services = Services(store, on_demand=True)
    token = secrets.token_urlsafe(32)
    return httpx.Client(
        transport=AppTransport(create_app(services, token), services.close),
        base_url="http://local",
        headers={"Authorization": f"Bearer {token}"},
        trust_env=False,
    )


class AppTransport(httpx.BaseTransport):
    """Calls an ASGI app from plain code. Unlike httpx's own, it streams bodies both ways."""

    def __init__(self, app: ASGIApp, on_close: Callable[[], None]) -> None:
        self._app, self._on_close = app, on_close
        self._closed: Future[None] = Future()
        started: Future[asyncio.AbstractEventLoop] = Future()

        async def serve() -> None:  # when it returns, asyncio cancels what is left
            started.set_result(asyncio.get_running_loop())
            await asyncio.wrap_future(self._closed)

        self._thread = threading.Thread(
            target=lambda: asyncio.run(serve()), name="layerdiff-local", daemon=True
        )
        self._thread.start()
        self._loop = started.result()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        exchange = _Exchange(self._app, self._loop, request)
        start = exchange.next_message()
        return httpx.Response(start["status"], headers=start.get("headers"), stream=exchange)

    def close(self) -> None:
        if not self._closed.done():
            self._on_close()
            self._closed.set_result(None)
            self._thread.join()


class _Exchange(httpx.SyncByteStream):
    """One request. The app asks for or offers each piece, and the caller's thread serves it."""

    def __init__(
        self, app: ASGIApp, loop: asyncio.AbstractEventLoop, request: httpx.Request
    ) -> None:
        assert isinstance(request.stream, httpx.SyncByteStream)
        self._body = iter(request.stream)
        self._body_ended = False
        # A message that the app sends, or None when it wants to receive; and where to reply.
        self._turns: queue.SimpleQueue[tuple[Message | None, Future[Message]] | None]
        self._turns = queue.SimpleQueue()
        path, _, query = request.url.raw_path.partition(b"?")
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": request.url.scheme,
            "path": request.url.path,
            "raw_path": path,
            "query_string": query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }

        async def call() -> None:
            await app(scope, self._receive, self._send)

        self._call = asyncio.run_coroutine_threadsafe(call(), loop)
        self._call.add_done_callback(lambda _: self._turns.put(None))

    def next_message(self) -> Message:
        try:
            while turn := self._turns.get():
                message, reply = turn
                if reply.set_running_or_notify_cancel():
                    reply.set_result({} if message else self._next_piece())
                if message:
                    return message
        except BaseException:
            self._call.cancel()
            raise
        self._call.result()
        raise httpx.ReadError("The local store ended its answer early.")

    def __iter__(self) -> Iterator[bytes]:
        more = True
        while more:
            message = self.next_message()
            more = message.get("more_body", False)
            yield bytes(message.get("body", b""))
        self._call.result()  # an unexpected error reaches the caller with its traceback

    def close(self) -> None:
        self._call.cancel()

    def _next_piece(self) -> Message:
        piece = next(self._body, None)
        self._body_ended = piece is None
        return {"type": "http.request", "body": piece or b"", "more_body": piece is not None}

    async def _receive(self) -> Message:
        if self._body_ended:  # it is listening for a disconnect, which here is a cancellation
            await asyncio.Event().wait()
        return await self._take_turn(None)

    async def _send(self, message: Message) -> None:
        await self._take_turn(message)

    async def _take_turn(self, message: Message | None) -> Message:
        reply: Future[Message] = Future()
        self._turns.put((message, reply))
        return await asyncio.wrap_future(reply)
