"""A fault that every layer has, as when they share a kernel.

Only the first layer stands out, because the later ones inherit as much error as they add. They are
named if the error stays as high in them, since a single fault's error fades from layer to layer.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.detect.detector import NodeScore
from layerdiff_analysis.blame.detect.tails import deviations
from layerdiff_analysis.blame.evidence import Evidence
from layerdiff_analysis.blame.noise import NoiseModel
from layerdiff_analysis.medians import finite_median


class Later(NamedTuple):
    """The same place in the layers after a culprit's."""

    repeats: list[NodeScore]
    unjudged: int  # layers that can be neither charged nor cleared


def later_layers(
    first: NodeScore,
    peers: list[MatchedTensor],
    weighed: dict[MatchedTensor, NodeScore],
    evidence: Evidence,
    model: NoiseModel,
) -> Later:
    """`peers` are the nodes of its role that come after it, and are no culprits themselves."""
    scores = [weighed[node] for node in peers if node in weighed]
    later = [replace(peer, affected=first.affected & peer.judged) for peer in scores]
    size, errors = _error(first, evidence), [_error(peer, evidence) for peer in later]
    if first.node.is_choice or not size:
        return Later([], len(peers))
    unjudged = len(peers) - sum(
        bool(peer.smallest < size and peer.affected.any()) for peer in later
    )
    sustained = sum(error >= model.kept * size for error in errors) >= model.sustained * len(later)
    if len(later) < 2 or not sustained or max(size, errors[0]) > model.saturated:
        return Later([], unjudged)
    spread = model.spread(first.node.code_kind) * model.after_fault
    gain = finite_median(later[0].gains[later[0].affected]) or 0.0
    if gain < math.exp(deviations(model.repeat_chance) * spread):
        return Later([], unjudged)
    return Later([peer for peer, error in zip(later, errors, strict=True) if error >= size / 2], 0)


def _error(fault: NodeScore, evidence: Evidence) -> float:
    return finite_median(evidence.own[fault.node.site.id][fault.affected]) or 0.0
