"""The activations of one run alone."""

from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Response

from layerdiff_server.dashboard.grid.cells import worst_cell
from layerdiff_server.dashboard.grid.heatmap import Subject, build_heatmap
from layerdiff_server.dashboard.grid.measures import RUN, choose_measure
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.grid.selection import facets, select_columns
from layerdiff_server.dashboard.grid.tokens import describe_token
from layerdiff_server.dashboard.recent import Recent
from layerdiff_server.dashboard.scan import RunScan
from layerdiff_server.dashboard.views.answer import Bin, Grid, answer
from layerdiff_server.web.dependencies import Reader

router = APIRouter(prefix="/run")

_SLICE_SECONDS = 1.0  # of reading for each request; the page asks again and shows the progress
_scans: Recent[RunScan] = Recent(4)


def _advanced(ctx: Reader, run: str) -> tuple[RunScan, float]:
    record = ctx.run(run)
    scan = _scans.get((record.id, record.pk), RunScan)
    if scan.frames >= record.frames:
        return scan, 1.0
    return scan, scan.advance(ctx.source(record), _SLICE_SECONDS)


Scan = Annotated[tuple[RunScan, float], Depends(_advanced)]


@router.get("")
def run_state(advanced: Scan) -> Response:
    scan, progress = advanced
    subject = scan.subject
    return answer(
        {
            "progress": progress,
            "frames": scan.frames,
            "modules": len(subject.sheet.modules),
            "unmapped": scan.unmapped,
            "facets": facets(subject.sheet),
            "first_nonfinite": _first_nonfinite(subject),
        }
    )


@router.get("/heatmap")
def run_heatmap(advanced: Scan, query: Grid) -> Response:
    return answer(build_heatmap(advanced[0].subject, query, choose_measure(RUN, query.metric)))


@router.get("/cell")
def run_cell(advanced: Scan, query: Bin) -> Response:
    return answer(worst_cell(advanced[0].subject, query, choose_measure(RUN, query.metric), RUN))


def _first_nonfinite(subject: Subject) -> dict[str, object] | None:
    if subject.marked_token is None:
        return None
    order = select_columns(subject.sheet, GridQuery())
    return {
        "module": subject.marked[0],
        "token": describe_token(subject.sheet, subject.marked_token, subject.texts),
        "place": int(np.flatnonzero(order == subject.marked_token)[0]),
    }
