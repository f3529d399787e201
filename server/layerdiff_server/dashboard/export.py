"""A comparison as one HTML file that needs no server and no network."""

import base64
import json
import re
from dataclasses import asdict
from hashlib import sha256
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from pydantic_core import to_json

from layerdiff_server.dashboard import assets
from layerdiff_server.dashboard.compared import Compared, Pair, open_comparison
from layerdiff_server.dashboard.grid.folding import fold_lines
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.views.answer import Grid
from layerdiff_server.web.dependencies import Reader

router = APIRouter()

_VIEW = {"metric", "error", "view", "fold", "modules"}
_TOKEN_FILTERS = {"request", "phase", "rank", "context"}
_ENTRY = "pages/compare/exported.js"
_CELLS = 60_000  # in each saved heatmap, which keeps the file small enough to attach to a ticket
_LEAST_COLUMNS, _MOST_COLUMNS, _MOST_ROWS = 24, 300, 2000


@router.get("/export/comparison.html", response_class=HTMLResponse, tags=["comparisons"])
def export_comparison(ctx: Reader, pairing: Pair, query: Grid) -> Response:
    """The comparison page as one self-contained file. Waits for the comparison."""
    compared = open_comparison(ctx.store, pairing, ctx.comparer.wait(pairing))
    names = (
        re.sub(r"[^A-Za-z0-9_-]+", "_", run.name) for run in (pairing.candidate, pairing.baseline)
    )
    headers = {"Content-Disposition": f'attachment; filename="{"-vs-".join(names)}.html"'}
    return HTMLResponse(_document(compared, query), headers=headers)


def _saved_heatmaps(compared: Compared, asked: GridQuery) -> dict[str, Any]:
    """Every view and metric with a row for each module. The page folds them itself."""
    modules, marked = compared.subject.sheet.modules, compared.subject.marked
    lines = fold_lines(modules, range(len(modules)), GridQuery(), marked)
    unfolded = sorted({line.block for line in lines if line.block and not line.folded})
    width = min(max(_CELLS // max(len(modules), 1), _LEAST_COLUMNS), _MOST_COLUMNS)
    saved = {}
    for error, measures in compared.measures.items():
        for metric in measures:
            for view in ("tokens", "steps", "types"):
                choice = {"view": view, "error": error, "metric": metric, "fold": "none"}
                query = GridQuery.model_validate(
                    {
                        **choice,
                        **asked.model_dump(include=_TOKEN_FILTERS),
                        "width": width,
                        "height": _MOST_ROWS,
                    }
                )
                heatmap = asdict(compared.heatmap(query))
                saved[f"{view}/{error}/{metric}"] = {**heatmap, "unfolded": unfolded}
    return saved


def _document(compared: Compared, query: GridQuery) -> str:
    saved = {
        "report": compared.report,
        "heatmaps": _saved_heatmaps(compared, query),
        "view": query.model_dump(include=_VIEW, exclude_defaults=True),
        "filters": query.model_dump(include=_TOKEN_FILTERS, exclude_defaults=True),
    }
    data = to_json(saved, inf_nan_mode="null").decode().replace("<", "\\u003c")
    imports = json.dumps({"imports": {p: _module_url(p) for p in assets.module_closure(_ENTRY)}})
    start = f'import "{_ENTRY}";'
    hashes = " ".join(f"'sha256-{_base64(sha256(s.encode()).digest())}'" for s in (imports, start))
    policy = (
        f"default-src 'none'; script-src data: {hashes}; style-src 'unsafe-inline'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>layerdiff</title>
<link rel="icon" href="data:image/svg+xml;base64,{_base64(assets.files()["icon.svg"])}">
<style>{"".join(map(assets.text, assets.STYLES))}</style>
<script src="{_script_url(assets.text("first-paint.js"))}"></script>
<script type="importmap">{imports}</script>
</head>
<body>
<script type="application/json" id="saved">{data}</script>
<script src="{_script_url(assets.text(assets.PLOTLY))}"></script>
<script type="module">{start}</script>
</body>
</html>"""


def _module_url(path: str) -> str:
    """Nothing is relative to a data: URL, so its imports name entries of the import map."""
    return _script_url(assets.IMPORT.sub(lambda m: assets.resolve(path, m[0]), assets.text(path)))


def _script_url(source: str) -> str:
    return f"data:text/javascript;charset=utf-8;base64,{_base64(source.encode())}"


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
