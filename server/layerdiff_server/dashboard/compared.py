"""A stored comparison, opened for drawing."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
from fastapi import Depends

from layerdiff_core.events import TokenTexts
from layerdiff_core.report import Layer, Precision, Report
from layerdiff_server.analysis.tile import Tile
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
from layerdiff_server.errors import ConflictError
from layerdiff_server.store.frames import events
from layerdiff_server.store.outcomes import StoredComparison
from layerdiff_server.store.queue import Pairing
from layerdiff_server.store.runs import RunRecord
from layerdiff_server.store.store import Store
from layerdiff_server.web.dependencies import During, Reader, parsed_options

_WEAKEST_FIRST: tuple[Precision, ...] = ("bound", "estimate", "exact")


@dataclass
class Compared:
    report: Report
    subject: Subject

    @cached_property
    def measures(self) -> dict[str, dict[str, Measure]]:
        """For total and for added error."""
        return {"total": comparison_measures(self.report.layers), "added": ADDED}

    def measure(self, query: GridQuery) -> Measure:
        return choose_measure(self.measures[query.error], query.metric)

    def heatmap(self, query: GridQuery) -> Heatmap:
        return build_heatmap(self.subject, query, self.measure(query))


_opened: Recent[Compared] = Recent(8)
_planes: Recent[bytes] = Recent(128 << 20, len)  # three metrics of 1,000 modules × 10,000 tokens


def open_comparison(store: Store, pairing: Pairing, stored: StoredComparison) -> Compared:
    def build() -> Compared:
        report = stored.report()
        parts: list[Part] = []
        for place, tile in enumerate(stored.tiles(())):
            if parts and tile.modules == parts[-1].modules:
                tile.modules = parts[-1].modules  # a long run has thousands of equal lists
            parts.append(_part(stored, place, tile))
        subject = Subject(
            sheet=Sheet(parts, [layer.module for layer in report.layers]),
            classes={layer.module: layer.cls for layer in report.layers},
            texts=token_texts(store, pairing.baseline, pairing.candidate),
            marked=[culprit.module for culprit in report.culprits],
        )
        return Compared(report, subject)

    return _opened.get(stored.stamp, build)


def comparison_measures(layers: Iterable[Layer]) -> dict[str, Measure]:
    """A heatmap is only as precise as its least precise module."""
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


def _pairing(
    ctx: Reader,
    candidate: str,
    window: During,
    baseline: str | None = None,
    noise: str | None = None,
    options: str | None = None,
) -> Pairing:
    return ctx.pairing(baseline, candidate, noise, parsed_options(options), window)


Pair = Annotated[Pairing, Depends(_pairing)]


def _latest(ctx: Reader, pairing: Pair) -> Compared:
    stored = ctx.comparer.stored(pairing)
    if stored is None:
        raise ConflictError("These runs have not been compared yet. Reload the page.")
    return open_comparison(ctx.store, pairing, stored)


Latest = Annotated[Compared, Depends(_latest)]
