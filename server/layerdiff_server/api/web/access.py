"""Who is asking: a bearer token, or the session cookie of a browser."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from layerdiff_core.models.api import Scope
from layerdiff_server.errors import ForbiddenError, UnauthorizedError
from layerdiff_server.store.access.tokens import Gate, Identity

WRONG_TOKEN = (
    "The token is wrong or revoked. Use the one that `layerdiff serve` keeps in its "
    "LAYERDIFF_DIR, or one from `layerdiff token create`."
)

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def cookie_name(request: Request) -> str:
    # Browsers share cookies between ports, and one host often has several servers.
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"layerdiff_session_{port}" if port.isascii() and port.isdigit() else "layerdiff_session"


def identify(request: Request, bearer: HTTPAuthorizationCredentials | None) -> Identity:
    gate: Gate = request.app.state.gate
    if bearer is not None:
        if identity := gate.by_token(bearer.credentials.strip()):
            return identity
        raise UnauthorizedError(WRONG_TOKEN)
    if secret := request.cookies.get(cookie_name(request)):
        if identity := gate.by_session(secret):
            _refuse_forgery(request)
            return identity
        raise UnauthorizedError("The session has ended. Sign in again with a token.")
    raise UnauthorizedError(
        "This needs a token. Open the link that `layerdiff serve` printed, or set LAYERDIFF_TOKEN, "
        "which is sent as `Authorization: Bearer TOKEN`."
    )


def require_scope(identity: Identity, scopes: tuple[Scope, ...]) -> None:
    if not any(map(identity.allows, scopes)):
        raise ForbiddenError(
            f'This needs a token with the scope "{scopes[0]}", and yours has '
            f"{', '.join(sorted(identity.scopes))}. See `layerdiff token create`."
        )


def require_project(identity: Identity, project: str | None) -> None:
    """A `project` of None stands for all of them."""
    if identity.project not in (None, project):
        wanted = "all projects" if project is None else f'project "{project}"'
        raise ForbiddenError(
            f'The token is for project "{identity.project}" only, and this needs one for {wanted}.'
        )


def _refuse_forgery(request: Request) -> None:
    """Another site can make a browser send the cookie, but not this header: CORS is off."""
    if request.method in ("GET", "HEAD"):
        return
    site = request.headers.get("sec-fetch-site", "same-origin")
    if request.headers.get("x-requested-with") != "layerdiff" or site != "same-origin":
        raise ForbiddenError(
            "A write by cookie must come from layerdiff's own pages. Send a bearer token instead."
        )
