"""The activations of one run alone."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Response

from layerdiff_server.api.web.dependencies import Reader, SteadyWindow
from layerdiff_server.dashboard.compared import token_texts
from layerdiff_server.dashboard.grid.cells import worst_cell
from layerdiff_server.dashboard.grid.heatmap import Subject, build_heatmap
from layerdiff_server.dashboard.grid.measures import (
    RUN,
    RUN_WITHOUT_PROMPTS,
    Measure,
    choose_measure,
)
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.grid.selection import facets, select_columns
from layerdiff_server.dashboard.grid.tokens import describe_token
from layerdiff_server.dashboard.recent import Recent
from layerdiff_server.dashboard.scan import RunScan
from layerdiff_server.dashboard.views.answer import Bin, Grid, answer

router = APIRouter(prefix="/run")

_SLICE_SECONDS = 1.0  # of reading for each request; the page asks again and shows the progress
_scans: Recent[RunScan] = Recent(4)


@dataclass
class Scanned:
    """What has been read of a run so far, with only what the caller may see."""

    scan: RunScan
    progress: float
    subject: Subject
    measures: dict[str, Measure]


def _scanned(ctx: Reader, run: str, window: SteadyWindow) -> Scanned:
    record = ctx.run(run)
    scan = _scans.get((record.id, record.pk, window), RunScan)
    progress = 1.0
    if scan.revision < record.frames:
        # The frames that name the tokens may lie before the window.
        scan.texts.update(token_texts(ctx.store, record) if window and not scan.frames else {})
        progress = scan.advance(ctx.source(record, window), _SLICE_SECONDS)
        if progress >= 1:
            scan.revision = record.frames
    if ctx.sees_prompts:
        return Scanned(scan, progress, scan.subject, RUN)
    return Scanned(scan, progress, scan.subject.without_prompts(), RUN_WITHOUT_PROMPTS)


Scan = Annotated[Scanned, Depends(_scanned)]


@router.get("")
def run_state(scanned: Scan) -> Response:
    scan, subject = scanned.scan, scanned.subject
    return answer(
        {
            "progress": scanned.progress,
            "frames": scan.frames,
            "modules": len(subject.sheet.modules),
            "unmapped": scan.unmapped,
            "facets": facets(subject.sheet),
            "first_nonfinite": _first_nonfinite(subject),
        }
    )


@router.get("/heatmap")
def run_heatmap(scanned: Scan, query: Grid) -> Response:
    measure = choose_measure(scanned.measures, query.metric)
    return answer(build_heatmap(scanned.subject, query, measure))


@router.get("/cell")
def run_cell(scanned: Scan, query: Bin) -> Response:
    measure = choose_measure(scanned.measures, query.metric)
    return answer(worst_cell(scanned.subject, query, measure, scanned.measures))


def _first_nonfinite(subject: Subject) -> dict[str, object] | None:
    if subject.marked_token is None:
        return None
    order = select_columns(subject.sheet, GridQuery())
    return {
        "module": subject.marked[0],
        "token": describe_token(subject.sheet, subject.marked_token, subject.texts),
        "place": int(np.flatnonzero(order == subject.marked_token)[0]),
    }
