"""The error that healthy code would give each row, foretold from the baseline's magnitudes."""

from collections.abc import Callable

import numpy as np

from layerdiff_server.analysis.align.blocks import Floats
from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame import noise
from layerdiff_server.analysis.blame.evidence import Evidence, Mark, Matrix
from layerdiff_server.analysis.measure.errors import Measured
from layerdiff_server.analysis.medians import row_medians
from layerdiff_server.analysis.read.sites import TensorSite

_NORMAL_PEAK = 3.5  # a normal row's largest value over its RMS
_MOST_HIDDEN = 5.0  # rounding in all the modules that were not compared, over that in one
_SHARP = 4.0  # amplification at which the report speaks of large scores


class Prediction:
    def __init__(self) -> None:
        # Kept from chunk to chunk, since an encoder's keys are not among the decoder's tokens.
        self._sizes: dict[TensorSite, float] = {}
        self._reaches: dict[TensorSite, float] = {}
        self._operands: dict[MatchedTensor, list[TensorSite]] = {}

    def note_sizes(self, measured: Measured, evidence: Evidence) -> None:
        """Each tensor's usual RMS, and a size that also weighs its outliers."""
        ids, distances = [node.site.id for node in measured.producers], measured.distances
        peaks = np.maximum(distances.baseline_max, -distances.baseline_min).astype(np.float32)
        usual = row_medians(evidence.size[ids])
        peak = row_medians(np.where(distances.compared, peaks, np.nan)) / _NORMAL_PEAK
        sizes = list(
            zip(usual.tolist(), np.sqrt(usual * np.fmax(usual, peak)).tolist(), strict=True)
        )
        for node, row_set in measured.row_sets.items():
            if sizes[row_set][0] > 0:
                self._sizes[node.site], self._reaches[node.site] = sizes[row_set]

    def predict(
        self,
        evidence: Evidence,
        node: MatchedTensor,
        measured: Measured,
        handed: Callable[[list[MatchedTensor]], Matrix],
    ) -> None:
        """Scale `evidence.inherited` by the code's amplification, and set `evidence.floor`.

        `handed` gives the largest error among some of the node's sources.
        """
        at, kind = node.site.id, node.code_kind
        model, inherited = noise.NOISE[kind], evidence.inherited[at]
        one_kernel = node.unit_roundoff * noise.ONE_ROUNDING * model.roundings**0.5
        floor = one_kernel * min(1 + 1.2 * node.uncompared_modules**0.5, _MOST_HIDDEN)
        source = next((n for n in node.sources if not n.is_choice), None)
        own = evidence.size[at]
        given = own if source is None else evidence.size[source.site.id]
        gain: Floats | float = 1.0
        if kind == "matrix":
            # A matrix scales noise as it scales any row, and may scale this signal by far less.
            average = node.weight_gain / node.width**0.5
            if source and self._sizes.get(source.site):
                average = max(average, self._sizes.get(node.site, 0) / self._sizes[source.site])
            gain = _bounded(average * given / own)
        elif kind == "scaling" and node.site.main:
            # Its weights may shrink the few large channels that hid the error of all others.
            gain = _bounded(max(node.weight_gain, self._sizes.get(node.site, 0)) / own)
        elif kind == "elementwise":
            # What shuts off most of its input keeps more of the error than of the signal.
            gain = _bounded(np.sqrt(given / own))
        elif kind == "convolution":
            # Its rows may be channels. A filter that rejects this signal passes as much noise.
            passed = node.weight_gain * self._sizes.get(source.site, 0) if source else 0
            gain = _bounded(max(self._sizes.get(node.site, 0), passed) / own)
        inherited *= gain * model.amplification
        evidence.floor[at] = floor * gain
        if kind in ("mixing", "opaque") and (sharpness := self._sharpness(node)) > 1:
            # A softmax turns a score's absolute error, which grows with it, into a relative one.
            in_scores = handed(_scored(node, self._operands[node]))
            np.fmax(inherited, in_scores * min(sharpness, noise.MOST_AMPLIFICATION), out=inherited)
            evidence.floor[at] = max(floor, min(sharpness * one_kernel, noise.HIGHEST_FLOOR))
            evidence.marks[at] |= int(Mark.SHARP) * (sharpness > _SHARP)
        # One huge element can carry a row's whole rounding error.
        distances, row_set = measured.distances, measured.row_sets[node]
        peak = np.maximum(distances.baseline_max[row_set], -distances.baseline_min[row_set])
        lone = node.unit_roundoff * np.fmin(peak / np.sqrt(distances.baseline[row_set]), 1)
        positions = evidence.token_pairs["position"] * evidence.token_pairs["causal"]
        evidence.floor[at] = (
            np.fmax(evidence.floor[at], lone) + node.roundoff_per_position * positions
        )

    def _sharpness(self, node: MatchedTensor) -> float:
        if node not in self._operands:
            self._operands[node] = _operands(node)
        sizes = [self._reaches[site] for site in self._operands[node] if site in self._sizes]
        query, key = (sizes * 2 or [0, 0])[:2]  # or one fused projection
        return node.score_scale * query * key / noise.USUAL_SCORE


def _operands(node: MatchedTensor) -> list[TensorSite]:
    """What its owner's own code computes with: in attention, the queries and keys come first."""
    floats = [n for n in node.sources if n.site.is_float]
    if node.from_leaf:
        return [n.site for n in floats] if len(floats) >= 3 else []
    own = [n for n in floats if n.site.call.parent is node.owner]
    if not any(n.site.main and n.code_kind in ("matrix", "opaque") and n.from_leaf for n in own):
        return []
    inputs = {n.site.call: n.site for n in reversed(own) if not n.site.is_output}
    read = {twin for site in inputs.values() for twin in site.twins if site is not node.site}
    outputs = [n for n in own if n.site.main and n.site not in read]
    if len(outputs) > 3:  # a norm of each head reads a reshaped projection
        normed = [n for n in outputs if n.code_kind == "scaling"]
        outputs = normed if len(normed) > 1 else outputs
    # Where the output projection is another module's, as in BERT, the kernel's result is returned.
    given = {twin for site in (node.owner.inputs if node.owner else ()) for twin in site.twins}
    only_projects = len(outputs) == 3 and given.issuperset(inputs.values())
    return [n.site for n in outputs] if only_projects or not node.site.is_output else []


def _scored(node: MatchedTensor, operands: list[TensorSite]) -> list[MatchedTensor]:
    """The sources that reach the scores: queries, keys, and tables such as rotary ones.

    Values are only averaged, and what a child reads counts through that child's output.
    """
    if len(operands) not in (1, 3):  # the queries and keys may be any of them
        return node.sources
    read = {twin for n in node.sources if n.site.call.parent is node.owner for twin in n.site.twins}
    tables = [n for n in node.sources if n.site.call is node.owner and n.site not in read]
    return [n for n in node.sources if n.site in operands[:2]] + tables * (not node.from_leaf)


def _bounded(gain: Floats) -> Floats:
    return np.minimum(np.fmax(gain, 1), noise.MOST_AMPLIFICATION)
