"""The web dashboard: its pages, the views that they draw, and the HTML export."""

from fastapi import APIRouter

router = APIRouter()
