"""Healthy code that amplifies error, by an amount that the baseline's magnitudes foretell."""

import re

import numpy as np

from layerdiff_server.analysis.align.blocks import Floats
from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame.evidence import Evidence, Mark
from layerdiff_server.analysis.measure.errors import Measured
from layerdiff_server.analysis.read.sites import CallInfo, TensorSite

_CONVOLUTION = re.compile(r"Conv(Transpose)?\dd$")
_USUAL_MATRIX_GAIN = 1.5  # which the limits for linear code already allow
_MOST_CANCELLATION = 8
_ATTENTION_STEPS = 2  # a kernel may round the scores, the weights and the result
_USUAL_SCORE = 4.0  # rms(q) · rms(k) in models whose attention gains about 2
_SCORE_POWER = 1.3
# Attention that rounding takes far beyond this is a finding, whatever its excuse.
_HIGHEST_FLOOR = 0.1


class Conditioning:
    def __init__(self) -> None:
        # Kept from chunk to chunk, since an encoder's keys are not among the decoder's tokens.
        self._sizes: dict[TensorSite, float] = {}

    def note_sizes(self, measured: Measured) -> None:
        """The usual RMS of each projection inside an attention module."""
        distances = measured.distances
        for node, row_set in measured.row_sets.items():
            if node.site.main and _is_attention(node.site.call.parent):
                squares = np.sort(distances.baseline[row_set][distances.compared[row_set]])
                if len(squares):
                    width = sum(block.width for block in node.match.blocks)
                    self._sizes[node.site] = float(squares[len(squares) // 2] / width) ** 0.5

    def allow(self, evidence: Evidence, node: MatchedTensor, measured: Measured) -> None:
        if node.code_kind == "activation":
            _allow_for_sparsity(evidence, node, measured)
        elif node.code_kind == "linear" and node.matrix_norm:
            _allow_for_cancellation(evidence, node, measured)
        elif node.owner and _CONVOLUTION.search(node.owner.cls):
            _allow_for_weak_channels(evidence, node, measured)
        elif node.mixes_rows and _is_attention(node.owner):
            floor = evidence.floor[node.site.id]
            np.maximum(floor, _ATTENTION_STEPS * node.unit_roundoff, out=floor)
            own = (s.site for s in node.sources if s.site.call.parent is node.owner)
            if sizes := [self._sizes[site] for site in own if site in self._sizes]:
                query, key = (sizes * 2)[:2]  # the first two projections, or one fused one
                _allow_for_large_scores(evidence, node, query * key)


def _is_attention(call: CallInfo | None) -> bool:
    return call is not None and "att" in (call.cls + call.module.rpartition(".")[2]).lower()


def _allow_for_sparsity(evidence: Evidence, node: MatchedTensor, measured: Measured) -> None:
    """An activation that shuts off most of its input keeps more of the error than of the signal."""
    squares = measured.distances.baseline
    for source in node.sources[:1]:
        with np.errstate(all="ignore"):
            shrinkage = np.sqrt(
                squares[measured.row_sets[source]] / squares[measured.row_sets[node]]
            )
        evidence.inherited[node.site.id] *= np.sqrt(np.minimum(np.fmax(shrinkage, 1), 1e4))


def _allow_for_cancellation(evidence: Evidence, node: MatchedTensor, measured: Measured) -> None:
    """A matrix scales noise by its average gain, though it may scale this signal by far less."""
    squares = measured.distances.baseline
    for source in [s for s in node.sources if s.site.is_float][:1]:
        average = node.matrix_norm / sum(block.width for block in source.match.blocks) ** 0.5
        with np.errstate(all="ignore"):
            gain = average * np.sqrt(
                squares[measured.row_sets[source]] / squares[measured.row_sets[node]]
            )
        _allow(evidence, node, gain / _USUAL_MATRIX_GAIN)


def _allow_for_weak_channels(evidence: Evidence, node: MatchedTensor, measured: Measured) -> None:
    """Its rows may be channels. A filter that rejects this signal passes as much noise as any."""
    row_set = measured.row_sets[node]
    squares, compared = measured.distances.baseline[row_set], measured.distances.compared[row_set]
    if compared.any():
        weakness = np.sqrt(np.median(squares[compared]) / np.maximum(squares, 1e-60))
        _allow(evidence, node, weakness)


def _allow(evidence: Evidence, node: MatchedTensor, gain: Floats) -> None:
    allowance = np.minimum(np.fmax(gain, 1), _MOST_CANCELLATION)
    evidence.inherited[node.site.id] *= allowance
    evidence.floor[node.site.id] *= allowance


def _allow_for_large_scores(evidence: Evidence, node: MatchedTensor, score: float) -> None:
    """Softmax turns a score's absolute error, which grows with q and k, into a relative one."""
    amplification = (score / _USUAL_SCORE) ** _SCORE_POWER
    if amplification > 1:
        at = node.site.id
        amplified = amplification * np.fmax(evidence.floor[at], evidence.inherited[at])
        evidence.floor[at] = np.maximum(evidence.floor[at], np.minimum(amplified, _HIGHEST_FLOOR))
        if amplification > 4:
            evidence.marks[at] |= int(Mark.SHARP)
