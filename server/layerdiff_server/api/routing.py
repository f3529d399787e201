"""What the API's routers share."""

from typing import Any

from fastapi import APIRouter

from layerdiff_core.models.api import Problem

BYTES = "application/octet-stream"
PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is refused."},
    503: {"model": Problem, "description": "Storage is away. Try again after Retry-After."},
}


def api_router(tag: str) -> APIRouter:
    return APIRouter(prefix="/api/v1", tags=[tag])


def binary(media_type: str) -> dict[str, Any]:
    """OpenAPI's description of a body of bytes."""
    schema = {"type": "string", "format": "binary"}
    return {"content": {media_type: {"schema": schema}}}
