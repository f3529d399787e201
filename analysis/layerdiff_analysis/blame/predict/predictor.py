"""Each row's healthy error: what it inherits, as its code amplifies that, and its own rounding."""

from collections.abc import Iterable

import numpy as np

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
        self._open_levels: dict[int, dict[TensorSite, float]] = {}  # of the latest request
        self._with_gaps: set[MatchedTensor] = set()  # some tokens of the chunk have no row there
        self._operands: dict[MatchedTensor, list[TensorSite]] = {}

    def predict(
        self, evidence: Evidence, row_sets: dict[MatchedTensor, int], producers: list[MatchedTensor]
    ) -> None:
        """These are as in `Measured`. Only producers get a prediction."""
        with np.errstate(all="ignore"):
            self._remember(evidence, row_sets, producers)
            nodes = [node for node in producers if not node.is_choice]
            gains, sharpness = self._amplifications(evidence, nodes), self._sharp_nodes(nodes)
            self._predict_rounding(evidence, nodes, gains, sharpness)
            gain_of = dict(zip(nodes, gains, strict=True))
            # One at a time, since a reordered node changes what the next ones are handed.
            for node in producers:
                evidence.inherited[node.site.id] = self._handed(evidence, node, node.sources)
                if node.is_choice:
                    self._predict_flips(evidence, node)
                else:
                    self._amplify(evidence, node, gain_of[node], sharpness.get(node))
                if node.match.is_reordered:
                    quantization.hand_on_predicted_error(evidence, node)

    def _predict_rounding(
        self,
        evidence: Evidence,
        nodes: list[MatchedTensor],
        gains: Matrix,
        sharpness: dict[MatchedTensor, float],
    ) -> None:
        model, at, floors = self._model, [node.site.id for node in nodes], np.empty_like(gains)
        for node, gain, floor in zip(nodes, gains, floors, strict=True):
            one_kernel = node.unit_roundoff * model.one_rounding
            one_kernel *= model.roundings(node.code_kind) ** 0.5
            kernels = min(1 + model.per_hidden * node.uncompared_modules**0.5, model.most_hidden)
            if node in sharpness:
                raised = min(sharpness[node] * one_kernel, model.highest_floor)
                floor[:] = max(one_kernel * kernels, raised)
            else:
                np.multiply(gain, one_kernel * kernels, out=floor)
            if node.input_rounding is not None:
                floor[:] = np.hypot(floor, gain * quantization.input_rounding_error(evidence, node))
        floors = np.fmax(floors, _one_element(evidence, nodes)) + _positions(evidence, nodes)
        is_sum = evidence.marks[at] & int(Mark.SUM) != 0  # A sum's rounding was observed.
        evidence.floor[at] = np.where(is_sum, evidence.floor[at], floors)

    def _amplify(
        self, evidence: Evidence, node: MatchedTensor, gain: Matrix, sharpness: float | None
    ) -> None:
        model, at = self._model, node.site.id
        inherited = evidence.inherited[at]
        # The relative errors of a product's two factors add in quadrature.
        inherited *= gain * 2**0.5 if node.code_kind in ("gated", "experts") else gain
        if sharpness:
            # A softmax turns a score's absolute error, which grows with it, into a relative one.
            in_scores = self._handed(evidence, node, attention.scored(node, self._operands[node]))
            np.fmax(inherited, in_scores * min(sharpness, model.most_amplification), out=inherited)
            is_sum = evidence.has(Mark.SUM, at)
            evidence.marks[at, ~is_sum] |= int(Mark.SHARP) * (sharpness > model.sharp)

    def _predict_flips(self, evidence: Evidence, node: MatchedTensor) -> None:
        """Where a choice's scores were not recorded, expect flips in proportion to its error."""
        at, picks = node.site.id, node.site.width
        error = np.hypot(evidence.inherited[at], node.unit_roundoff)
        guess = np.where(np.isnan(evidence.own[at]), np.nan, self._model.flips_per_error * error)
        by_scores = evidence.floor[at]
        evidence.floor[at] = np.minimum(
            np.where(np.isfinite(by_scores), by_scores, guess * picks), picks
        )

    def _amplifications(self, evidence: Evidence, nodes: list[MatchedTensor]) -> Matrix:
        """How much more each node's code scales error than it scales each row's signal."""
        gains = np.empty((len(nodes), len(evidence.token_pairs)), np.float32)
        for line, node in enumerate(nodes):
            gains[line] = self._amplification(evidence, node)
        return np.asarray(np.minimum(np.fmax(gains, 1), self._model.most_amplification))

    def _amplification(self, evidence: Evidence, node: MatchedTensor) -> Matrix | float:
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
        return np.asarray(gain)

    def _sharp_nodes(self, nodes: list[MatchedTensor]) -> dict[MatchedTensor, float]:
        found = {n: self._sharpness(n) for n in nodes if n.code_kind in ("mixing", "opaque")}
        return {node: sharpness for node, sharpness in found.items() if sharpness > 1}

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
        largest = np.full(len(evidence.token_pairs), cast, np.float32)
        for source in sources:
            errors = evidence.error[source.site.id]
            if source in self._with_gaps:
                errors = np.where(np.isnan(errors), self._levels.get(source.site, 0), errors)
            np.maximum(largest, errors, out=largest)
        return largest

    def _remember(
        self, evidence: Evidence, row_sets: dict[MatchedTensor, int], producers: list[MatchedTensor]
    ) -> None:
        made = [node.site.id for node in producers]
        usual = row_medians(evidence.size[made])
        peak = row_medians(evidence.peak[made]) / self._model.normal_peak
        sizes, reaches = usual.tolist(), np.sqrt(usual * np.fmax(usual, peak)).tolist()
        levels = evidence.levels(self._model.one_bad_row, made).tolist()
        has_gaps = np.asarray(np.isnan(evidence.error[made]).any(axis=1)).tolist()
        self._with_gaps = {node for node, at in row_sets.items() if has_gaps[at]}
        # A sequence that is cut into chunks hands on the largest level among them.
        first, last = evidence.token_pairs["request"][[0, -1]].tolist()
        earlier = self._open_levels.get(first, {})
        own = {node.site: levels[at] for node, at in row_sets.items() if levels[at] >= 0}
        joined = earlier | {site: max(level, earlier.get(site, 0)) for site, level in own.items()}
        self._levels |= joined
        self._open_levels = {last: joined if first == last else own}
        for node, at in row_sets.items():
            if sizes[at] > 0:
                self._sizes[node.site], self._reaches[node.site] = sizes[at], reaches[at]


def _one_element(evidence: Evidence, nodes: list[MatchedTensor]) -> Matrix:
    """One huge element can carry a row's whole rounding error."""
    at = [node.site.id for node in nodes]
    roots = _column(sum(block.width for block in node.match.blocks) ** 0.5 for node in nodes)
    share = evidence.peak[at] / (evidence.size[at] * roots)
    return np.asarray(_column(node.unit_roundoff for node in nodes) * np.fmin(share, 1))


def _positions(evidence: Evidence, nodes: list[MatchedTensor]) -> Matrix:
    """Rotary angles lose precision as positions grow."""
    positions = evidence.token_pairs["position"] * evidence.token_pairs["causal"]
    rates = _column(node.roundoff_per_position for node in nodes)
    return np.asarray(rates * positions.astype(np.float32))


def _column(values: Iterable[float]) -> Matrix:
    return np.fromiter(values, np.float32)[:, None]


def _cast_error(node: MatchedTensor) -> float:
    """A grafted tensor is rounded to the candidate's dtype, and hands that error on."""
    ours, theirs = (
        row_roundoff(s.spec.dtype) for s in (node.site, node.match.hypothesis.baseline[0])
    )
    return ours if ours > theirs else 0.0
