"""The web dashboard: its pages, the views that they draw, and the HTML export."""

from fastapi import APIRouter

from layerdiff_server.dashboard import export, pages, static_files
from layerdiff_server.dashboard.pages import sign_in_page
from layerdiff_server.dashboard.views import comparison, history, module, run, training

__all__ = ["router", "sign_in_page"]

router = APIRouter()
router.include_router(export.router, prefix="/api/v1")
router.include_router(pages.router, include_in_schema=False)
router.include_router(static_files.router, include_in_schema=False)
# The views change with the pages that draw them, so they are no part of the public API.
for _views in (comparison, module, run, training, history):
    router.include_router(_views.router, prefix="/api/v1/views", include_in_schema=False)
