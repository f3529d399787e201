"""What one stretch of a long run hands on to the next: its reasons, findings and evidence."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter

import numpy as np

from layerdiff_analysis.tile import CellState, Tile
from layerdiff_analysis.verdict.decision import decided
from layerdiff_analysis.verdict.integrity import missing_requests
from layerdiff_core.models.report import GateResult, Report
from layerdiff_core.models.verdict import Reason

_CULPRITS_IN_EVIDENCE = 4  # of those that one round names; a fault in every layer needs no more
_STEPS_IN_EVIDENCE = 2
_SUBJECTS = ("module", "gate", "side", "exception", "source")  # facts that tell reasons apart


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
    """The report without the large parts that are true only of its own stretch."""
    output = report.output and report.output.model_copy(update={"sequences": []})
    return report.model_copy(
        update={"layers": [], "differences": [], "notes": [], "output": output}
    )


def settled(report: Report) -> Report:
    """The report without the doubts that frames which are still to come can remove."""
    # The server adds a reference's reasons anew to each audit.
    own = [reason for reason in report.reasons if reason.facts.get("source") != "reference"]
    kept = [each for each in own if each.kind != "doubt" or not each.facts.get("provisional")]
    if len(kept) < len(own):  # what those doubts held back is no evidence yet
        kept = [reason for reason in kept if reason.kind in ("fault", "doubt")]
    return decided(report, kept)


def with_earlier(report: Report, earlier: Report | None) -> Report:
    """One report with the reasons and the findings of both stretches."""
    if earlier is None:
        return report
    marked = [
        reason.model_copy(update={"facts": reason.facts | {"earlier": True}})
        for reason in earlier.reasons
        if reason.kind != "no_data" and reason.code != "requests_missing"
    ]
    merged = with_findings_of(report, earlier)
    return decided(merged, distinct([*_still_missing(report, earlier), *marked]))


def with_findings_of(report: Report, other: Report) -> Report:
    """A copy that also has the other's culprits, errors, losses and gates that did not pass."""
    merged = report.model_copy()
    named = {culprit.module for culprit in report.culprits}
    merged.culprits = report.culprits + [c for c in other.culprits if c.module not in named]
    merged.findings = report.findings + [f for f in other.findings if not named & set(f.modules)]
    sick = {finding.module for finding in report.health if finding.severity == "error"}
    errors = [f for f in other.health if f.severity == "error" and f.module not in sick]
    merged.health = errors + report.health
    merged.variations = report.variations or other.variations
    merged.capture_hint = report.capture_hint or other.capture_hint
    if not report.coverage.losses:
        lost = other.coverage.model_dump(include={"frames_lost", "losses"})
        merged.coverage = report.coverage.model_copy(update=lost)
    merged.gates = [
        max(_ranked(report, gate.gate), _ranked(other, gate.gate), key=itemgetter(0))[1] or gate
        for gate in report.gates
    ]
    return merged


def _ranked(report: Report, gate: str) -> tuple[int, GateResult | None]:
    """A gate's result and its weight. One that was undecided for lack of tokens has none."""
    result = next((each for each in report.gates if each.gate == gate), None)
    kinds = {reason.kind for reason in report.reasons if reason.facts.get("gate") == gate}
    has_passed = result is not None and result.status == "passed"
    return 3 if "fault" in kinds else 2 if "doubt" in kinds else int(has_passed), result


def distinct(reasons: Iterable[Reason]) -> list[Reason]:
    """The first reason of each kind, code and subject."""
    firsts: dict[tuple[str, ...], Reason] = {}
    for reason in reasons:
        subject = (str(reason.facts.get(name)) for name in _SUBJECTS)
        firsts.setdefault((reason.kind, reason.code, *subject), reason)
    return list(firsts.values())


def _still_missing(report: Report, earlier: Report) -> Iterator[Reason]:
    """The report's reasons. A request is missing only if the earlier stretches lack it too."""
    before = [r.facts["requests"] for r in earlier.reasons if r.code == "requests_missing"]
    for reason in report.reasons:
        now = reason.facts.get("requests")
        if reason.code != "requests_missing" or not isinstance(now, list):
            yield reason
        elif before and isinstance(before[0], list) and (both := set(now) & set(before[0])):
            facts = reason.facts | {"requests": [number for number in now if number in both]}
            yield missing_requests("doubt" if reason.kind == "doubt" else "no_data", facts)
