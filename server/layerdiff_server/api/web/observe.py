"""Timing and logging each request, and the headers that every response carries."""

import logging
import time

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerdiff_server.metrics import Metrics

access_log = logging.getLogger("layerdiff.access")

_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"}
_DEFAULT_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
}


class Observe:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status = time.monotonic(), 500

        async def observed(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
                if "etag" not in headers:
                    headers.setdefault("Cache-Control", "no-store")
            await send(message)

        try:
            return await self.app(scope, receive, observed)
        finally:
            # The route's pattern, never the address, which may hold a token or a run's name.
            route = getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in _METHODS else "other"
            seconds = time.monotonic() - started
            self.metrics.requests.labels(method, route, status).observe(seconds)
            access_log.info("%s %s %d %.0f ms", method, route, status, seconds * 1000)
