"""Swapping `?token=` on any page for a session cookie."""

from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from layerdiff_core.errors import LayerdiffError
from layerdiff_server.api.web import access
from layerdiff_server.api.web.problems import answer_error, is_page
from layerdiff_server.errors import UnauthorizedError
from layerdiff_server.store.access.tokens import SESSION_SECONDS, Gate


class Login:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self.app
        if scope["type"] == "http":
            request = Request(scope)
            if is_page(request) and "token" in request.query_params:
                try:
                    respond = await run_in_threadpool(_sign_in, request)
                except LayerdiffError as error:
                    respond = answer_error(request, error)
        await respond(scope, receive, send)


def sign_out(request: Request, response: Response) -> None:
    name = access.cookie_name(request)
    request.app.state.gate.end_session(request.cookies.get(name, ""))
    response.delete_cookie(name, path=_cookie_path(request), httponly=True)


def _sign_in(request: Request) -> Response:
    gate: Gate = request.app.state.gate
    secret = request.query_params["token"].strip()
    identity = gate.by_code(secret) or gate.by_token(secret)
    session = request.cookies.get(access.cookie_name(request))
    request.state.is_signed_in = bool(session and gate.by_session(session))
    # A link that works once is often opened again, by the person whom it signed in.
    if identity is None and not (request.state.is_signed_in and gate.has_issued(secret)):
        raise UnauthorizedError(access.WRONG_TOKEN)
    # With one leading slash and no backslash, the address cannot lead to another site.
    path = "/" + quote(request.scope["path"].lstrip("/"), safe="/%")
    query = urlencode([item for item in request.query_params.multi_items() if item[0] != "token"])
    response = RedirectResponse(f"{path}?{query}" if query else path, 303)
    if identity is None:
        return response
    access.require_scope(identity, ("read",))
    response.set_cookie(
        access.cookie_name(request),
        gate.start_session(identity),
        max_age=SESSION_SECONDS,
        path=_cookie_path(request),
        httponly=True,
        samesite="lax",  # "strict" would drop the session on a link followed from a chat
        secure="https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto")),
    )
    return response


def _cookie_path(request: Request) -> str:
    return str(request.scope["root_path"] or "/")
