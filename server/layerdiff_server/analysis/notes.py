"""What a reader should know beside the verdict."""

import numpy as np

from layerdiff_core.report import Culprit
from layerdiff_server.analysis.alignment import Alignment
from layerdiff_server.analysis.evidence import Mark
from layerdiff_server.analysis.explain import percent
from layerdiff_server.analysis.limits import finite_median

_NOTABLE_ERROR = 0.05


def notes_on(alignment: Alignment, culprits: list[Culprit]) -> list[str]:
    evidence, notes = alignment.evidence, []
    if alignment.candidate_visits.paired_in_order and alignment.compared:
        notes.append("No input is close to one of the baseline's, so samples were paired in order.")
    if not evidence.columns["fair"].all():
        notes.append(
            f"Culprits, their counts and the medians come from {len(evidence.columns)} tokens: "
            "a fair sample and the most suspicious of all. Other metrics cover every token."
        )
    differing = np.asarray((evidence.marks & int(Mark.REPLICAS_DIFFER)).any(axis=1))
    first = next((node for node in alignment.nodes if differing[node.site.id]), None)
    if first and not culprits:
        notes.append(
            f"Replicas disagree across ranks from {first.site.call.label or 'the root'} on, "
            "though by no more than rounding."
        )
    blamed = {culprit.module for culprit in culprits}
    if (sharpest := _sharpest_attention(alignment)) and sharpest[1] not in blamed:
        notes.append(
            f"The attention scores in {sharpest[1]} are so large that rounding alone explains its "
            f"error of about {percent(sharpest[0])}. A fault there could hide: try float32."
        )
    flips = sum(
        int((evidence.own[node.site.id] > 0).sum()) for node in alignment.nodes if node.is_decision
    )
    if flips and not culprits:
        notes.append(f"Near ties explain the choices of experts that differ: {flips:,}.")
    return notes


def _sharpest_attention(alignment: Alignment) -> tuple[float, str] | None:
    """The largest error that was put down to large scores, and its module."""
    evidence, found = alignment.evidence, []
    sharp = np.asarray((evidence.marks & int(Mark.SHARP)).any(axis=1))
    for node in alignment.nodes:
        if node.owner and sharp[node.site.id]:
            error = finite_median(evidence.own[node.site.id]) or 0.0
            inherited = finite_median(evidence.inherited[node.site.id]) or 0.0
            if error > max(_NOTABLE_ERROR, 3 * inherited):
                found.append((error, node.owner.label))
    return max(found, default=None)
