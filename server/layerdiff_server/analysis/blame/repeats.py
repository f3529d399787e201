"""A fault that every layer has, as when they share a kernel.

Only the first layer's stands out: the later ones inherit as much error as they add. But a lone
fault's error fades in the next layer, and a repeated one's is topped up there and ever after.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame import noise
from layerdiff_server.analysis.blame.evidence import Evidence
from layerdiff_server.analysis.blame.judge import NodeScore
from layerdiff_server.analysis.medians import finite_median

_SATURATED = 0.7  # error cannot grow much beyond this, whatever a module adds


class Later(NamedTuple):
    """The same place in the layers after a culprit's."""

    repeats: list[NodeScore]
    unjudged: int  # layers that can be neither charged nor cleared


def later_layers(
    first: NodeScore,
    peers: list[MatchedTensor],
    weighed: dict[MatchedTensor, NodeScore],
    evidence: Evidence,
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
    sustained = sum(error >= 0.9 * size for error in errors) >= noise.SUSTAINED * len(later)
    if len(later) < 2 or not sustained or max(size, errors[0]) > _SATURATED:
        return Later([], unjudged)
    model = noise.NOISE[first.node.code_kind]
    spread = math.hypot(model.role, model.module) * model.after_fault
    gain = finite_median(later[0].gains[later[0].affected]) or 0.0
    if gain < math.exp(noise.deviations(noise.REPEAT_CHANCE) * spread):
        return Later([], unjudged)
    return Later([peer for peer, error in zip(later, errors, strict=True) if error >= size / 2], 0)


def _error(fault: NodeScore, evidence: Evidence) -> float:
    return finite_median(evidence.own[fault.node.site.id][fault.affected]) or 0.0
