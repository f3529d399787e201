"""Every error as one clear sentence or two: JSON for programs, a page for browsers."""

from html import escape
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from layerdiff_core.errors import FrameError, FrameTooLargeError, LayerdiffError
from layerdiff_core.models.api import Problem
from layerdiff_server.errors import NotFoundError, RequestError, SupersededError
from layerdiff_server.jobs.loop import log
from layerdiff_server.store.db.database import storable

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "2"},
}
_SOURCES = ("body", "query", "path")
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>layerdiff</title>
<meta name="color-scheme" content="light dark"><p>{message}<p><a href="{root}/">All runs</a>"""


def is_page(request: Request) -> bool:
    in_api = request.scope["path"].startswith(f"{request.scope['root_path']}/api/")
    return request.method == "GET" and not in_api


def problem(request: Request, status: int, message: str, is_missing: bool = False) -> Response:
    message, headers = storable(message), _HEADERS.get(status, {})
    if is_page(request) and "text/html" in request.headers.get("accept", ""):
        if status in (401, 403):  # another token may do
            from layerdiff_server.dashboard import sign_in_page

            return sign_in_page(request, message, status)
        page = _PAGE.format(message=escape(message), root=escape(request.scope["root_path"]))
        return HTMLResponse(
            page, status, {**headers, "Content-Security-Policy": "default-src 'none'"}
        )
    body = Problem(detail=message, code="not_found" if is_missing else "")
    return Response(
        body.model_dump_json(exclude_defaults=True), status, headers, "application/json"
    )


def answer_error(request: Request, error: Exception) -> Response:
    status, message = _explained(error)
    if status == 503 and not isinstance(error, SupersededError):
        log.warning("%s", message)
        # The cause may name hosts and users, and an outage also hides who is asking.
        if not request.app.state.services.on_demand:
            message = (
                "The server cannot use its storage just now. Try again; its log has the cause."
            )
    response = problem(request, status, message, isinstance(error, NotFoundError))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def handle_errors(app: FastAPI) -> None:
    kinds = LayerdiffError, RequestValidationError, HTTPException, ClientDisconnect, Exception
    for kind in kinds:
        app.add_exception_handler(kind, answer_error)


def _fault(error: dict[str, Any]) -> str:
    """One validation error, without pydantic's wording for the usual ones."""
    path = [part for part in error["loc"] if isinstance(part, str) and part not in _SOURCES]
    place, details = ".".join(path)[:100] or "the body", error.get("ctx", {})
    if error["type"] == "string_too_long":
        start, most = error["input"][:20], details["max_length"]
        return f'In {place}, "{start}…" has {len(error["input"]):,} characters. The most is {most}.'
    if error["type"] == "too_long":
        return f"There are too many {place}. The most is {details['max_length']}."
    if error["type"] == "string_pattern_mismatch":
        return f"In {place}, {error['input'][:40]!r} has a character or a form that is not allowed."
    message = str(details.get("error", "")) if error["type"] == "value_error" else error["msg"]
    return f"{place}: {(message or error['msg']).rstrip('.')}."


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        if isinstance(error.__cause__, RequestError):  # raised while FastAPI read the body
            return _explained(error.__cause__)
        return error.status_code, f"{error.detail}. The routes are described at /docs."
    if isinstance(error, RequestValidationError):
        return 422, " ".join(["The request is not valid.", *map(_fault, error.errors()[:5])])
    if isinstance(error, RequestError):
        return error.status, str(error)
    if isinstance(error, FrameError):
        return 413 if isinstance(error, FrameTooLargeError) else 400, str(error)
    if isinstance(error, LayerdiffError):
        return 422, str(error)
    if isinstance(error, ClientDisconnect):
        return 400, "The connection closed before the body ended."
    return 500, "The server failed. This is a bug in layerdiff; its log has the details."
