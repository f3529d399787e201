"""Serving scripts and styles. They hold no data, so they need no token."""

import gzip
from functools import cache

from fastapi import APIRouter, Request, Response

from layerdiff_server.dashboard import assets
from layerdiff_server.errors import NotFoundError

router = APIRouter()

_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}


@router.get("/static/{version}/{path:path}")
def static_file(version: str, path: str, request: Request) -> Response:
    content = assets.files().get(path)
    if content is None:
        raise NotFoundError("The dashboard has no such file. Reload the page.")
    # During an upgrade, a page of one version may ask a server of another.
    lifetime = "public, max-age=31536000, immutable" if version == assets.version() else "no-store"
    headers = {"Cache-Control": lifetime, "Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        content, headers["Content-Encoding"] = _compressed(path), "gzip"
    return Response(content, media_type=_MEDIA_TYPES[path.rpartition(".")[2]], headers=headers)


@cache
def _compressed(path: str) -> bytes:
    return gzip.compress(assets.files()[path], 1)
