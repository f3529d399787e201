"""Serving scripts and styles. They hold no data, so they need no token."""

from fastapi import APIRouter, Request, Response

from layerdiff_server.dashboard import assets
from layerdiff_server.errors import NotFoundError

router = APIRouter()


@router.get("/static/{version}/{path:path}")
def static_file(version: str, path: str, request: Request) -> Response:
    content = assets.files().get(path)
    if content is None:
        raise NotFoundError("The dashboard has no such file. Reload the page.")
    # During an upgrade, a page of one version may ask a server of another.
    lifetime = "public, max-age=31536000, immutable" if version == assets.version() else "no-store"
    headers = {"Cache-Control": lifetime, "Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        content, headers["Content-Encoding"] = assets.compressed(path), "gzip"
    return Response(content, media_type=assets.media_type(path), headers=headers)
