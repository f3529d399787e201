"""Gradients and custom metrics, by step and across runs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Query, Response

from layerdiff_core.events import CustomMetric
from layerdiff_core.models.api import Gradient
from layerdiff_server.api.run_results.gradients import gradients
from layerdiff_server.api.web.dependencies import Reader
from layerdiff_server.dashboard.grid.binning import bin_edges
from layerdiff_server.dashboard.grid.cells import worst_cell
from layerdiff_server.dashboard.grid.gradients import gradient_sheet
from layerdiff_server.dashboard.grid.heatmap import Subject, build_heatmap
from layerdiff_server.dashboard.grid.measures import (
    GRADIENT_DIFFERENCES,
    GRADIENTS,
    choose_measure,
)
from layerdiff_server.dashboard.recent import Recent
from layerdiff_server.dashboard.views.answer import Bin, Grid, answer
from layerdiff_server.store.runs.frames import events
from layerdiff_server.store.runs.runs import RunRecord
from layerdiff_server.store.store import Store

router = APIRouter()

_POINTS = 1000
_MEASURES = GRADIENTS | GRADIENT_DIFFERENCES
_Point = tuple[int, float | None]  # step, value
_Metrics = dict[str, dict[str, list[_Point]]]  # by name, then by module

_gradients: Recent[list[Gradient]] = Recent(8)
_gradient_subjects: Recent[Subject] = Recent(4)
_metrics: Recent[_Metrics] = Recent(8)


@dataclass
class Curve:
    run: str
    x: list[int] | list[str]
    y: list[float]


def _runs(
    ctx: Reader, run: str, beside: Annotated[list[str] | None, Query(max_length=6)] = None
) -> list[RunRecord]:
    """The page's run, then those beside it. Gradients are compared with the first of those."""
    return [ctx.run(name) for name in (run, *(beside or ()))]


Runs = Annotated[list[RunRecord], Depends(_runs)]


@router.get("/gradients")
def gradient_curves(ctx: Reader, runs: Runs, parameter: str = "") -> Response:
    own = _gradients_of(ctx.store, runs[:2])
    parameters = list(dict.fromkeys(gradient.parameter for gradient in own))
    worst = max(own, key=lambda gradient: _opposite(gradient) or 0, default=None)
    chosen = parameter or (worst.parameter if worst else "")
    norms, signs = [], []
    for index, run in enumerate(runs):
        # Equal signs are symmetric, so each of the others is compared with the page's run.
        found = _gradients_of(ctx.store, [run, runs[0]]) if index else own
        found = [gradient for gradient in found if gradient.parameter == chosen]
        norms.append(_curve(run, ((g.step, g.norm) for g in found)))
        signs.append(_curve(run, ((g.step, _opposite(g)) for g in found if index)))
    return answer({"parameters": parameters, "parameter": chosen, "norms": norms, "signs": signs})


@router.get("/gradients/heatmap")
def gradient_heatmap(ctx: Reader, runs: Runs, query: Grid) -> Response:
    query.view = "steps"
    subject = _gradient_subject(ctx.store, runs[:2], query.metric)
    return answer(build_heatmap(subject, query, choose_measure(_MEASURES, query.metric)))


@router.get("/gradients/cell")
def gradient_cell(ctx: Reader, runs: Runs, query: Bin) -> Response:
    query.view = "steps"
    subject = _gradient_subject(ctx.store, runs[:2], query.metric)
    return answer(worst_cell(subject, query, choose_measure(_MEASURES, query.metric), _MEASURES))


@router.get("/metrics")
def metric_curves(ctx: Reader, runs: Runs, name: str = "", module: str | None = None) -> Response:
    tables = [_metrics_of(ctx.store, run) for run in runs]
    name = name or next(iter(tables[0]), "")
    modules = list(tables[0].get(name, ()))
    module = next(iter(modules), "") if module is None else module
    by_step, by_module = [], []
    for run, table in zip(runs, tables, strict=True):
        points = table.get(name, {})
        by_step.append(_curve(run, points.get(module, ())))
        means = [float(np.mean(np.array(points[each], float)[:, 1])) for each in points]
        by_module.append(Curve(run.name, list(points), means))
    chosen = {"name": name, "names": list(tables[0]), "module": module, "modules": modules}
    return answer({**chosen, "by_step": by_step, "by_module": by_module})


def _opposite(gradient: Gradient) -> float | None:
    return None if gradient.equal_signs is None else 1 - gradient.equal_signs


def _curve(run: RunRecord, points: Iterable[_Point]) -> Curve:
    """At most _POINTS, each the value of largest magnitude in its stretch of steps."""
    table = np.array(sorted(points, key=lambda point: point[0]), float).reshape(-1, 2)
    edges = bin_edges(len(table), "", _POINTS)
    stretches = np.split(np.abs(table[:, 1]), edges[1:-1]) if len(table) else []
    kept = table[[start + part.argmax() for start, part in zip(edges, stretches, strict=False)]]
    return Curve(run.name, [int(step) for step in kept[:, 0]], kept[:, 1].tolist())


def _gradients_of(store: Store, runs: list[RunRecord]) -> list[Gradient]:
    baseline = runs[1] if len(runs) > 1 else None
    return _gradients.get(tuple(runs), lambda: gradients(store, runs[0], baseline))


def _gradient_subject(store: Store, runs: list[RunRecord], metric: str) -> Subject:
    differences = metric in GRADIENT_DIFFERENCES
    return _gradient_subjects.get(
        (tuple(runs), differences),
        lambda: Subject(gradient_sheet(_gradients_of(store, runs), differences=differences)),
    )


def _metrics_of(store: Store, run: RunRecord) -> _Metrics:
    def collect() -> _Metrics:
        table: _Metrics = defaultdict(lambda: defaultdict(list))
        for _, event in events(store, run, CustomMetric):
            table[event.name][event.module].append((event.step, event.value))
        return table

    return _metrics.get(run, collect)
