"""What a reader should know beside the verdict."""

import numpy as np

from layerdiff_core.report import Culprit
from layerdiff_server.analysis.blame.evidence import Mark
from layerdiff_server.analysis.medians import finite_median
from layerdiff_server.analysis.report.compared import Compared
from layerdiff_server.analysis.report.explain import percent

_NOTABLE_ERROR = 0.05


def notes_on(compared: Compared, culprits: list[Culprit]) -> list[str]:
    evidence, notes = compared.evidence, []
    if compared.alignment.candidate_occurrences.paired_in_order and compared.totals.tokens:
        notes.append("No input is close to one of the baseline's, so samples were paired in order.")
    if not evidence.token_pairs["fair"].all():
        notes.append(
            f"Culprits, their counts and the medians come from {len(evidence.token_pairs)} tokens: "
            "a fair sample and the most suspicious of all. Other metrics cover every token."
        )
    differing = np.asarray((evidence.marks & int(Mark.REPLICAS_DIFFER)).any(axis=1))
    first = next((node for node in compared.alignment.nodes if differing[node.site.id]), None)
    if first and not culprits:
        notes.append(
            f"Replicas disagree across ranks from {first.site.call.label or 'the root'} on, "
            "though by no more than rounding."
        )
    blamed = {culprit.module for culprit in culprits}
    if (sharpest := _sharpest_attention(compared)) and sharpest[1] not in blamed:
        notes.append(
            f"The attention scores in {sharpest[1]} are so large that rounding alone explains its "
            f"error of about {percent(sharpest[0])}. A fault there could hide: try float32."
        )
    flips = sum(
        int((evidence.own[node.site.id] > 0).sum())
        for node in compared.alignment.nodes
        if node.is_decision
    )
    if flips and not culprits:
        notes.append(f"Near ties explain the choices of experts that differ: {flips:,}.")
    return notes


def _sharpest_attention(compared: Compared) -> tuple[float, str] | None:
    """The largest error that was put down to large scores, and its module."""
    evidence, found = compared.evidence, []
    sharp = np.asarray((evidence.marks & int(Mark.SHARP)).any(axis=1))
    for node in compared.alignment.nodes:
        if node.owner and sharp[node.site.id]:
            error = finite_median(evidence.own[node.site.id]) or 0.0
            inherited = finite_median(evidence.inherited[node.site.id]) or 0.0
            if error > max(_NOTABLE_ERROR, 3 * inherited):
                found.append((error, node.owner.label))
    return max(found, default=None)
