"""What one stretch of a long run hands on to the next: its findings, and where they show."""

import heapq
from collections.abc import Iterable
from itertools import islice

import numpy as np

from layerdiff_core.report import Report
from layerdiff_server.analysis.tile import CellState, Tile

_CULPRITS_IN_EVIDENCE = 4  # of those that one round names; a fault in every layer needs no more
_STEPS_IN_EVIDENCE = 2
_EARLIER = "Earlier in the run: "
_PASSES = ("identical", "within_noise")


class Suspects:
    """For each module, the steps at which it added the most error."""

    def __init__(self) -> None:
        self._worst: dict[str, list[tuple[float, int]]] = {}

    def add(self, tile: Tile) -> None:
        added = np.nan_to_num(tile.metrics["added"], nan=0, posinf=np.inf)
        added[tile.state == CellState.NONFINITE] = np.inf
        steps = tile.columns["step"][added.argmax(axis=1)].tolist()
        for module, error, step in zip(
            tile.modules, added.max(axis=1).tolist(), steps, strict=True
        ):
            known = self._worst.get(module, [])
            self._worst[module] = heapq.nlargest(_STEPS_IN_EVIDENCE, [*known, (error, step)])

    def steps(self, modules: Iterable[str]) -> set[int]:
        chosen = islice(modules, _CULPRITS_IN_EVIDENCE)
        return {step for module in chosen for error, step in self._worst.get(module, ()) if error}


def carried(report: Report) -> Report:
    """Without what is only true of its own stretch, and large."""
    return report.model_copy(update={"layers": [], "differences": [], "notes": []})


def with_earlier(report: Report, earlier: Report | None) -> Report:
    """The verdict and the culprits of both."""
    if earlier is None:
        return report
    merged = report.model_copy()
    if _weight(earlier) > _weight(report):
        merged.verdict = earlier.verdict
        merged.summary = _EARLIER + earlier.summary.removeprefix(_EARLIER)
        if earlier.verdict == "inconclusive":
            lost = earlier.coverage.model_dump(include={"frames_lost", "losses"})
            merged.coverage = report.coverage.model_copy(update=lost)
    named = {culprit.module for culprit in report.culprits}
    merged.culprits = report.culprits + [c for c in earlier.culprits if c.module not in named]
    merged.findings = report.findings + [f for f in earlier.findings if not named & set(f.modules)]
    sick = {finding.module for finding in report.health if finding.severity == "error"}
    errors = [f for f in earlier.health if f.severity == "error" and f.module not in sick]
    merged.health = errors + report.health
    merged.variations = report.variations or earlier.variations
    merged.capture_hint = report.capture_hint or earlier.capture_hint
    return merged


def _weight(report: Report) -> int:
    """A stretch with nothing to compare takes nothing from a pass. One with a loss or NaN does."""
    if report.verdict in _PASSES:
        return 1 + _PASSES.index(report.verdict)
    if report.verdict == "regression":
        return 4
    has_error = any(finding.severity == "error" for finding in report.health)
    return 3 if report.coverage.losses or has_error else 0
