"""Each row's healthy error: what it inherits, as its code amplifies that, and its own rounding."""

import numpy as np

from layerdiff_analysis.align.blocks import Floats
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.evidence import Evidence, Mark, Matrix
from layerdiff_analysis.blame.noise import NoiseModel
from layerdiff_analysis.blame.predict import attention, quantization
from layerdiff_analysis.measure.errors import least_size
from layerdiff_analysis.medians import row_medians
from layerdiff_analysis.read.sites import TensorSite
from layerdiff_analysis.rounding import row_roundoff


class Predictor:
    """Fills in `inherited` and `floor` of the evidence, one chunk of tokens at a time."""

    def __init__(self, model: NoiseModel) -> None:
        self._model = model
        self.grafted: frozenset[str] = frozenset()  # sites that hand on no error
        # These outlive a chunk, since an encoder's keys are not among the decoder's tokens.
        self._sizes: dict[TensorSite, float] = {}  # the usual RMS
        self._reaches: dict[TensorSite, float] = {}  # a size that also weighs outliers
        self._levels: dict[TensorSite, float] = {}  # the error handed to tokens that have no row
        self._operands: dict[MatchedTensor, list[TensorSite]] = {}

    def predict(
        self, evidence: Evidence, nodes: list[MatchedTensor], producers: list[MatchedTensor]
    ) -> None:
        """`producers` are the nodes that made their rows. The others only pass rows on."""
        with np.errstate(all="ignore"):
            self._remember(evidence, nodes)
            for node in producers:
                evidence.inherited[node.site.id] = self._handed(evidence, node, node.sources)
                if node.is_choice:
                    self._predict_flips(evidence, node)
                else:
                    self._predict_error(evidence, node)
                if node.match.is_reordered:
                    quantization.hand_on_predicted_error(evidence, node)

    def _predict_error(self, evidence: Evidence, node: MatchedTensor) -> None:
        model, at = self._model, node.site.id
        inherited, gain = evidence.inherited[at], self._amplification(evidence, node)
        # The relative errors of a product's two factors add in quadrature.
        inherited *= gain * (2**0.5 if node.code_kind in ("gated", "experts") else 1)
        one_kernel = node.unit_roundoff * model.one_rounding
        one_kernel *= model.roundings(node.code_kind) ** 0.5
        kernels = min(1 + model.per_hidden * node.uncompared_modules**0.5, model.most_hidden)
        floor = one_kernel * kernels * gain
        is_sum = evidence.has(Mark.SUM, at)
        if node.code_kind in ("mixing", "opaque") and (sharpness := self._sharpness(node)) > 1:
            # A softmax turns a score's absolute error, which grows with it, into a relative one.
            in_scores = self._handed(evidence, node, attention.scored(node, self._operands[node]))
            np.fmax(inherited, in_scores * min(sharpness, model.most_amplification), out=inherited)
            floor = max(one_kernel * kernels, min(sharpness * one_kernel, model.highest_floor))
            evidence.marks[at, ~is_sum] |= int(Mark.SHARP) * (sharpness > model.sharp)
        floor = np.hypot(floor, gain * quantization.input_rounding_error(evidence, node))
        floor = np.fmax(floor, _one_element(evidence, node)) + _positions(evidence, node)
        np.copyto(evidence.floor[at], floor, where=~is_sum)  # A sum's rounding was observed.

    def _predict_flips(self, evidence: Evidence, node: MatchedTensor) -> None:
        """Where a choice's scores were not recorded, expect flips in proportion to its error."""
        at, picks = node.site.id, node.site.width
        error = np.hypot(evidence.inherited[at], node.unit_roundoff)
        guess = np.where(np.isnan(evidence.own[at]), np.nan, self._model.flips_per_error * error)
        by_scores = evidence.floor[at]
        evidence.floor[at] = np.minimum(
            np.where(np.isfinite(by_scores), by_scores, guess * picks), picks
        )

    def _amplification(self, evidence: Evidence, node: MatchedTensor) -> Floats | float:
        """How much more the node's code scales error than it scales each row's signal."""
        source = next((n for n in node.sources if not n.is_choice), None)
        own = evidence.size[node.site.id]
        given = own if source is None else evidence.size[source.site.id]
        usual = self._sizes.get(node.site, 0)
        usually_given = self._sizes.get(source.site, 0) if source else 0
        if node.code_kind == "matrix":
            # A matrix scales noise as it scales any row, and may scale this signal by far less.
            average = node.weight_gain / node.width**0.5
            gain = max(average, usual / usually_given if usually_given else 0) * given / own
        elif node.code_kind == "scaling" and node.site.main:
            # A norm's weights may shrink the few large channels that hid the error of all others.
            gain = max(node.weight_gain, usual) / own
            # It also scales up a tiny row, whose error was taken over a larger size than its own.
            gain = gain * np.fmax(least_size(node.width) * usually_given / given, 1)
        elif node.code_kind == "elementwise":
            # An activation that zeroes most inputs shrinks signal more than error.
            gain = np.sqrt(given / own)
        elif node.code_kind == "convolution":
            # Its rows may be channels, and a filter that rejects this signal still passes noise.
            gain = max(usual, node.weight_gain * usually_given) / own
        else:
            return 1.0
        return np.asarray(np.minimum(np.fmax(gain, 1), self._model.most_amplification))

    def _sharpness(self, node: MatchedTensor) -> float:
        """The spread of the node's attention scores, over the usual one."""
        if node not in self._operands:
            self._operands[node] = attention.operands(node)
        sizes = [self._reaches[site] for site in self._operands[node] if site in self._sizes]
        query, key = (sizes * 2 or [0, 0])[:2]  # One fused projection stands for both.
        return node.score_scale * query * key / self._model.usual_score

    def _handed(
        self, evidence: Evidence, node: MatchedTensor, among: list[MatchedTensor]
    ) -> Matrix:
        """The largest error among these sources. One with no row for a token gives its level."""
        sources = [source for source in among if not source.is_choice]
        cast = 0.0
        if self.grafted:
            replaced = [
                source
                for source in sources
                if node.site not in source.site.twins
                and not self.grafted.isdisjoint(twin.key for twin in source.site.twins)
            ]
            sources = [source for source in sources if source not in replaced]
            cast = max(map(_cast_error, replaced), default=0.0)
        errors = evidence.error[[source.site.id for source in sources]]
        levels = np.array([self._levels.get(source.site, 0) for source in sources], np.float32)
        largest: Matrix = np.where(np.isnan(errors), levels[:, None], errors).max(
            axis=0, initial=cast
        )
        return largest

    def _remember(self, evidence: Evidence, nodes: list[MatchedTensor]) -> None:
        usual = row_medians(evidence.size)
        peak = row_medians(evidence.peak) / self._model.normal_peak
        sizes, reaches = usual.tolist(), np.sqrt(usual * np.fmax(usual, peak)).tolist()
        levels = evidence.levels(self._model.one_bad_row).tolist()
        for site in (node.site for node in nodes):
            if sizes[site.id] > 0:
                self._sizes[site], self._reaches[site] = sizes[site.id], reaches[site.id]
            if levels[site.id] >= 0:
                self._levels[site] = levels[site.id]


def _one_element(evidence: Evidence, node: MatchedTensor) -> Matrix:
    """One huge element can carry a row's whole rounding error."""
    at, width = node.site.id, sum(block.width for block in node.match.blocks)
    share = evidence.peak[at] / (evidence.size[at] * width**0.5)
    return np.asarray(node.unit_roundoff * np.fmin(share, 1))


def _positions(evidence: Evidence, node: MatchedTensor) -> Floats:
    """Rotary angles lose precision as positions grow."""
    tokens = evidence.token_pairs
    return np.asarray(node.roundoff_per_position * tokens["position"] * tokens["causal"])


def _cast_error(node: MatchedTensor) -> float:
    """A grafted tensor is rounded to the candidate's dtype, and hands that error on."""
    ours, theirs = (
        row_roundoff(s.spec.dtype) for s in (node.site, node.match.hypothesis.baseline[0])
    )
    return ours if ours > theirs else 0.0
