"""Preparing a request's path for routing."""

from urllib.parse import unquote

from fastapi import Request
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from layerdiff_server.api.web.problems import problem

ADDRESS_BYTES = 32_768


class Addresses:
    """Applies the path prefix, and keeps an escaped slash inside its segment."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self.app, self.prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self.app
        if scope["type"] == "http":
            raw_path = scope["raw_path"].partition(b"?")[0]
            path = "/".join(map(_segment, raw_path.decode(errors="replace").split("/")))
            if path == self.prefix:
                query = scope["query_string"].decode("latin-1")
                respond, path = RedirectResponse(f"{path}/?{query}".rstrip("?")), path + "/"
            # Some proxies strip the prefix and some do not.
            has_prefix = path.startswith(f"{self.prefix}/")
            scope.update(path=path if has_prefix else self.prefix + path, root_path=self.prefix)
            address = raw_path + b"?" + scope["query_string"]
            if len(address) > ADDRESS_BYTES:
                message = f"The address is longer than the limit of {ADDRESS_BYTES} bytes."
                respond = problem(Request(scope), 414, message)
            elif b"%00" in address or b"\0" in address:  # Postgres cannot even look for one
                respond = problem(Request(scope), 400, "The address holds a NUL. Remove it.")
        await respond(scope, receive, send)


def _segment(raw: str) -> str:
    return unquote(raw).replace("%", "%25").replace("/", "%2F")
