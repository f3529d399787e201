"""A fault that every layer has, as when they share a kernel.

Only the first layer's stands out: the later ones inherit as much error as they add. But a lone
fault's error fades in the next layer, and a repeated one's is topped up there and ever after.
"""

from dataclasses import replace

from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.align.module_names import role
from layerdiff_server.analysis.blame.evidence import Evidence
from layerdiff_server.analysis.blame.judge import NodeScore
from layerdiff_server.analysis.medians import finite_median

_NEXT_GAIN = 1.5
_NEXT_GAIN_IF_UNSTEADY = 2.2  # code that mixes rows, or error near 100%, gains more by itself
_SUSTAINED = 0.9  # of the first fault's error
_SHARE_SUSTAINED = 0.8


def suspects(
    first: NodeScore, weighed: dict[MatchedTensor, NodeScore], evidence: Evidence
) -> list[NodeScore]:
    """The same place in the later layers, if their error leaves room for the same fault."""
    place = _place(first.node)
    peers = [fault for node, fault in weighed.items() if _place(node) == place]
    if len(peers) < 3 or peers[0] is not first or first.node.is_decision:
        return []
    later = [replace(peer, affected=first.affected & peer.judged) for peer in peers[1:]]
    size, errors = _error(first, evidence), [_error(peer, evidence) for peer in later]
    sustained = sum(error >= _SUSTAINED * size for error in errors)
    if not size or sustained < _SHARE_SUSTAINED * len(later):
        return []
    return [peer for peer, error in zip(later, errors, strict=True) if error >= size / 2]


def is_topped_up(first: NodeScore, following: NodeScore, evidence: Evidence) -> bool:
    largest = max(_error(first, evidence), _error(following, evidence))
    unsteady = first.node.mixes_rows or largest > 0.7
    gain = finite_median(following.gains[following.affected]) or 0.0
    return gain >= (_NEXT_GAIN_IF_UNSTEADY if unsteady else _NEXT_GAIN)


def _error(fault: NodeScore, evidence: Evidence) -> float:
    return finite_median(evidence.own[fault.node.site.id][fault.affected]) or 0.0


def _place(node: MatchedTensor) -> tuple[str, bool, str]:
    return role(node.site.call.label), node.site.is_output, node.site.slot
