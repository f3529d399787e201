"""Healthy code that amplifies error, by an amount that the baseline's magnitudes foretell."""

import numpy as np

from layerdiff_server.analysis.evidence import Evidence, Mark
from layerdiff_server.analysis.graph import Node
from layerdiff_server.analysis.measure import Measured

_USUAL_SCORE = 4.0  # rms(q) · rms(k) in models whose attention gains about 2
_SCORE_POWER = 1.3
# Attention that rounding takes far beyond this is a finding, whatever its excuse.
_HIGHEST_FLOOR = 0.04


def allow_for_conditioning(evidence: Evidence, node: Node, measured: Measured) -> None:
    if node.nature == "activation":
        _allow_for_sparsity(evidence, node, measured)
    elif node.mixes_rows and node.owner and node.owner.children:
        _allow_for_large_scores(evidence, node, measured)


def _allow_for_sparsity(evidence: Evidence, node: Node, measured: Measured) -> None:
    """An activation that shuts off most of its input keeps more of the error than of the signal."""
    squares = measured.distances.baseline
    for source in node.sources[:1]:
        with np.errstate(all="ignore"):
            shrinkage = np.sqrt(squares[measured.units[source]] / squares[measured.units[node]])
        evidence.inherited[node.site.id] *= np.sqrt(np.clip(np.nan_to_num(shrinkage), 1, 1e4))


def _allow_for_large_scores(evidence: Evidence, node: Node, measured: Measured) -> None:
    """Softmax turns a score's absolute error, which grows with q and k, into a relative one."""
    assert node.owner is not None
    if "att" not in (node.owner.cls + node.owner.module.rpartition(".")[2]).lower():
        return
    sizes = []
    for source in node.sources:
        unit = measured.units[source]
        squares = measured.distances.baseline[unit][measured.distances.compared[unit]]
        if source.site.main and source.site.call.parent is node.owner and len(squares):
            width = sum(block.width for block in source.match.blocks)
            sizes.append(float(np.sqrt(np.median(squares) / width)))
    if not sizes:
        return
    query, key = (sizes * 2)[:2]  # the first two projections, or one fused one
    amplification = (query * key / _USUAL_SCORE) ** _SCORE_POWER
    if amplification > 1:
        at = node.site.id
        amplified = amplification * np.fmax(evidence.floor[at], evidence.inherited[at])
        evidence.floor[at] = np.maximum(evidence.floor[at], np.minimum(amplified, _HIGHEST_FLOOR))
        if amplification > 4:
            evidence.marks[at] |= int(Mark.SHARP)
