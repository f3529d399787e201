"""A comparison as one HTML file that needs no server and no network."""

import base64
import re
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from pydantic_core import to_json

from layerdiff_core.render.grades import replaced_grades
from layerdiff_server.api.web.dependencies import Reader, WithPrompts
from layerdiff_server.dashboard import assets
from layerdiff_server.dashboard.compared import Compared, View, open_comparison
from layerdiff_server.dashboard.grid.heatmap import Heatmap
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.grid.selection import facets
from layerdiff_server.dashboard.views.answer import Grid

router = APIRouter()

_VIEW = {"metric", "error", "view", "fold", "flip", "modules", "x", "y"}
_TOKEN_FILTERS = {"request", "phase", "rank", "context"}
_POLICY = (
    "default-src 'none'; script-src data:; style-src 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'"
)
_CELLS = 60_000  # in each saved heatmap, which keeps the file small enough to attach to a ticket
_LEAST_COLUMNS, _MOST_COLUMNS, _MOST_ROWS = 24, 300, 2000


@router.get("/export/comparison.html", response_class=HTMLResponse, tags=["comparisons"])
def export_comparison(ctx: Reader, view: View, query: Grid, with_prompts: WithPrompts) -> Response:
    """The comparison page as one self-contained file. Waits for the comparison."""
    compared = open_comparison(ctx, view, ctx.comparer.wait(view.pairing) if view.pairing else None)
    if not with_prompts:
        compared = compared.without_prompts()
    names = (
        re.sub(r"[^A-Za-z0-9_-]+", "_", run.name)
        for run in (compared.report.candidate, compared.report.baseline)
    )
    headers = {"Content-Disposition": f'attachment; filename="{"-vs-".join(names)}.html"'}
    return HTMLResponse(_document(compared, query), headers=headers)


def _saved_heatmaps(compared: Compared, asked: GridQuery) -> dict[str, Heatmap]:
    """Every view and metric with a row for each module. The page filters and groups the rows."""
    modules = compared.subject.sheet.modules
    width = min(max(_CELLS // max(len(modules), 1), _LEAST_COLUMNS), _MOST_COLUMNS)
    views: dict[str, dict[str, Any]] = {
        "tokens": {"view": "tokens", "width": width},
        "steps": {"view": "steps", "width": width},
        "time": {"view": "time", "width": width},
        "types": {"view": "tokens", "width": 1},  # each module's worst token
    }
    if asked.x and asked.view != "types":  # the zoom window keeps its detail
        views[f"{asked.view}@{asked.x}"] = {**views[asked.view], "x": asked.x}
    shared = {**asked.model_dump(include=_TOKEN_FILTERS), "fold": "none", "height": _MOST_ROWS}
    return {
        f"{name}/{error}/{metric}": compared.heatmap(
            GridQuery.model_validate({**shared, **view, "error": error, "metric": metric})
        )
        for error, measures in compared.measures.items()
        for metric in measures
        for name, view in views.items()
    }


def _document(compared: Compared, query: GridQuery) -> str:
    saved = {
        "report": compared.report,
        "grades": replaced_grades(compared.report),
        "has_times": facets(compared.subject.sheet).has_times,
        "has_heatmap": bool(compared.subject.sheet.modules),
        "heatmaps": _saved_heatmaps(compared, query),
        "view": query.model_dump(include=_VIEW, exclude_defaults=True),
        "filters": query.model_dump(include=_TOKEN_FILTERS, exclude_defaults=True),
    }
    data = to_json(saved, inf_nan_mode="null").decode().replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>layerdiff</title>
<link rel="icon" href="{_inline("icon.svg")}">
<style>{assets.files()[assets.STYLES].decode()}</style>
<script src="{_inline("first-paint.js")}"></script>
<link id="plotly" href="{_inline(assets.PLOTLY)}">
</head>
<body>
<script type="application/json" id="saved">{data}</script>
<script src="{_inline("pages/compare/exported.js")}"></script>
</body>
</html>"""


def _inline(path: str) -> str:
    content = base64.b64encode(assets.files()[path]).decode()
    return f"data:{assets.media_type(path)};charset=utf-8;base64,{content}"
