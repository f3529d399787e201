"""A stored comparison, opened for drawing."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from fastapi import Depends, Query

from layerdiff_analysis.tile import Tile
from layerdiff_core.events import TokenTexts
from layerdiff_core.models.prompts import without_prompts
from layerdiff_core.models.report import Layer, Precision, Report
from layerdiff_server.api.web.dependencies import Context, Reader, SteadyWindow, parsed_options
from layerdiff_server.dashboard.grid.disagreement import Measures, only_disagreements
from layerdiff_server.dashboard.grid.heatmap import Heatmap, Subject, build_heatmap
from layerdiff_server.dashboard.grid.measures import (
    ADDED,
    COMPARISON,
    Array,
    Measure,
    choose_measure,
)
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.grid.sheet import STATE, Part, Sheet
from layerdiff_server.dashboard.recent import Recent
from layerdiff_server.errors import ConflictError, InvalidError, NotFoundError
from layerdiff_server.store.comparisons.outcomes import StoredComparison
from layerdiff_server.store.comparisons.queue import Pairing
from layerdiff_server.store.comparisons.saved import SavedReport
from layerdiff_server.store.runs.frames import events
from layerdiff_server.store.runs.runs import RunRecord
from layerdiff_server.store.store import Store

_WEAKEST_FIRST: tuple[Precision, ...] = ("bound", "estimate", "exact")


@dataclass
class Compared:
    report: Report
    subject: Subject
    measures: Measures  # for total and for added error

    def without_prompts(self) -> "Compared":
        return Compared(without_prompts(self.report), self.subject.without_prompts(), self.measures)

    def measure(self, query: GridQuery) -> Measure:
        return choose_measure(self.measures[query.error], query.metric)

    def heatmap(self, query: GridQuery) -> Heatmap:
        return build_heatmap(self.subject, query, self.measure(query))


@dataclass(frozen=True)
class Viewed:
    """What a page's address names: a comparison, or a saved report and the comparison behind it."""

    pairing: Pairing | None  # None if a saved report's baseline is not in the store
    saved: SavedReport | None = None


_opened: Recent[Compared] = Recent(8)
_planes: Recent[bytes] = Recent(128 << 20, len)  # three metrics of 1,000 modules × 10,000 tokens


def open_comparison(ctx: Context, view: Viewed, stored: StoredComparison | None) -> Compared:
    """With only what the caller may see. With nothing `stored`, a saved report has no heatmap."""

    def build() -> Compared:
        source = view.saved or stored
        assert source is not None
        report, pairing = source.report(), view.pairing
        subject = Subject(
            sheet=Sheet(_parts(stored) if stored else [], [each.module for each in report.layers]),
            classes={layer.module: layer.cls for layer in report.layers},
            texts=token_texts(ctx.store, pairing.baseline, pairing.candidate) if pairing else {},
            marked=[culprit.module for culprit in report.culprits],
            shows_kl=report.proof is None,  # with grafted tensors, it is not the model's KL
        )
        measures = {"total": comparison_measures(report.layers), "added": ADDED}
        if report.is_audit:
            measures = only_disagreements(measures, report.culprits)
        return Compared(report, subject, measures)

    compared = _opened.get((stored and stored.stamp, view.saved and view.saved.id), build)
    return compared if ctx.sees_prompts else compared.without_prompts()


def _parts(stored: StoredComparison) -> list[Part]:
    parts: list[Part] = []
    for place, tile in enumerate(stored.tiles(())):
        if parts and tile.modules == parts[-1].modules:
            tile.modules = parts[-1].modules  # a long run has thousands of equal lists
        parts.append(_part(stored, place, tile))
    return parts


def comparison_measures(layers: Iterable[Layer]) -> dict[str, Measure]:
    """Mark each estimated measure with the weakest precision among the modules."""
    found = {layer.precision.get("rel_l2", "estimate") for layer in layers if not layer.identical}
    weakest: Precision = min(found, key=_WEAKEST_FIRST.index, default="exact")
    return {
        name: replace(measure, precision=weakest) if measure.precision == "estimate" else measure
        for name, measure in COMPARISON.items()
    }


def token_texts(store: Store, *runs: RunRecord) -> dict[int, str]:
    found = (event for run in runs for _, event in events(store, run, TokenTexts))
    return {token: text for event in found for token, text in event.texts.items()}


def _part(stored: StoredComparison, place: int, tile: Tile) -> Part:
    shape = tile.state.shape

    def plane(name: str) -> Array:
        dtype = np.uint8 if name == STATE else np.float32
        data = _planes.get((stored.stamp, place, name), lambda: stored.plane(place, name))
        return np.frombuffer(data, dtype).reshape(shape)

    return Part(tile.modules, tile.columns, tile.requests, tile.contexts, plane)


def _viewed(
    ctx: Reader,
    window: SteadyWindow,
    candidate: str | None = None,
    baseline: str | None = None,
    noise: str | None = None,
    options: str | None = None,
    report: Annotated[str | None, Query(description="A saved report, in place of runs.")] = None,
) -> Viewed:
    if report is not None:
        saved = ctx.saved_report(report)
        return Viewed(ctx.still_stored(saved.request), saved)
    if candidate is None:
        raise InvalidError("Name a `candidate` run, or a saved `report`.")
    return Viewed(ctx.pairing(baseline, candidate, noise, parsed_options(options), window))


View = Annotated[Viewed, Depends(_viewed)]


def _pairing(view: View) -> Pairing:
    if view.pairing is None:
        raise NotFoundError("This needs the report's baseline run, which is not in the store.")
    return view.pairing


Pair = Annotated[Pairing, Depends(_pairing)]


def _latest(ctx: Reader, view: View, pairing: Pair) -> Compared:
    stored = ctx.comparer.stored(pairing)
    if stored is None:
        raise ConflictError("These runs have not been compared yet. Reload the page.")
    return open_comparison(ctx, view, stored)


Latest = Annotated[Compared, Depends(_latest)]
