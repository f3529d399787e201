"""What a comparison rests on: its tokens and modules, and what was lost or unseen."""

from collections import Counter

import numpy as np

from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.explain.splits import find_splits
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_core.events import Unseen
from layerdiff_core.models.report import Coverage


def coverage_of(compared: Compared) -> Coverage:
    alignment, totals = compared.alignment, compared.totals
    baseline, candidate = alignment.baseline, alignment.candidate
    used = [n for n in alignment.nodes if n.site.is_output and totals.has(n.site.call.label)]
    ours = {node.site.call.label for node in used}
    theirs = {site.call.label for node in used for site in node.match.hypothesis.baseline}
    unmapped: dict[str, bool] = {}
    candidate_only: dict[str, bool] = {}
    for call in candidate.table.calls.values():
        others = alignment.names.counterparts(call)
        theirs.update(other.label for other in others)
        if call.label not in ours and (call.inputs or call.outputs or not call.children):
            (unmapped if others else candidate_only)[call.label] = True
    labels = dict.fromkeys(call.label for call in baseline.table.calls.values())
    runs = (("baseline", baseline), ("candidate", candidate))
    names = np.fromiter(totals.tokens, np.uint64)
    return Coverage(
        tokens_compared=len(totals.tokens),
        tokens_baseline_only=len(np.setdiff1d(alignment.baseline_occurrences.prefixes, names)),
        tokens_candidate_only=len(np.setdiff1d(alignment.candidate_occurrences.prefixes, names)),
        tokens_thinned=max(baseline.thinned, candidate.thinned),
        modules_compared=len(ours),
        modules_baseline_only=[label for label in labels if label not in theirs],
        modules_candidate_only=[label for label in candidate_only if label not in unmapped],
        modules_unmapped=list(unmapped),
        frames_lost=baseline.frames_lost + candidate.frames_lost,
        losses=[f"The {side} lost {what}" for side, run in runs for what in _losses(run)],
        unseen=_unseen(baseline.mishaps.unseen, candidate.mishaps.unseen),
        splits=find_splits(compared),
    )


def _unseen(baseline: list[Unseen], candidate: list[Unseen]) -> list[str]:
    def where(event: Unseen) -> str:
        if event not in candidate:
            return "the baseline"
        return "both runs" if event in baseline else "the candidate"

    events = baseline + candidate
    return list(dict.fromkeys(f"In {where(e)}: {e.reason} {e.fix}".strip() for e in events))


def _losses(run: RunIndex) -> list[str]:
    counts: Counter[tuple[str, str]] = Counter()
    for loss in run.losses:
        for unit in ("frames", "passes", "tensors", "whole_tensors"):
            counts[unit.replace("_", " "), loss.reason] += getattr(loss, unit)
    missing = run.frames_lost - sum(loss.frames for loss in run.losses)
    counts["frames", "they never arrived"] += missing
    return [f"{n} {unit}: {reason.rstrip('.')}." for (unit, reason), n in counts.items() if n > 0]
