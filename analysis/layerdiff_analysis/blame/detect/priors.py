"""Where a healthy node's gain lies: by the model, by like layers, or by a measured floor."""

import math
from typing import NamedTuple

import numpy as np

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.floors import Floor, MeasuredNoise, PassedRuns
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_core.rows import BUCKETS

_SKETCH_SPREAD = (2 * BUCKETS) ** -0.5  # of the logarithm of a norm that a sketch estimates


class Prior(NamedTuple):
    """The centre and standard deviation of the logarithm of a healthy node's median gain."""

    centre: float
    spread: float
    source: str = "model"


class Priors:
    def __init__(
        self,
        expected: Expected,
        floor: Floor | PassedRuns | None,
        deviations: float,
        trusts_peers: bool,
    ) -> None:
        self._expected, self._model, self._floor = expected, expected.model, floor
        self._deviations, self._trusts_peers = deviations, trusts_peers
        self.sources: set[str] = set()  # of the priors that were used
        self.peers: dict[tuple[object, ...], list[MatchedTensor]] = {}
        for node in expected.nodes:
            if expected.median_gain(node):
                self.peers.setdefault((node.role, node.code_kind), []).append(node)

    def measured(self, node: MatchedTensor) -> MeasuredNoise | None:
        return self._floor.at(node) if self._floor else None

    def of(self, node: MatchedTensor) -> Prior:
        prior, measured = self._by_peers(node), self.measured(node)
        if measured is not None and measured.is_accepted:
            predicted = float(self._expected.predicted_medians[node.site.id] or 1)
            raised = max(math.hypot(1, measured.excess / predicted), measured.gain)
            prior = prior._replace(centre=max(prior.centre, math.log(raised)))
        if measured is not None and self._is_alike(node, measured):
            tight = Prior(_log_gain(measured), self._model.measured, "measured")
            prior = min(prior, tight, key=lambda each: each.centre + self._deviations * each.spread)
        self.sources.add(prior.source)
        return prior

    def role_strength(self, peers: list[MatchedTensor]) -> float:
        """Test a role as a whole: a small fault in every layer moves all their gains one way."""
        model, expected, logs, alike = self._model, self._expected, [], []
        half = model.spread(peers[0].code_kind) / math.sqrt(2)
        for node in peers:
            gain, measured = math.log(expected.gain_medians[node.site.id]), self.measured(node)
            accepted = measured is not None and measured.is_accepted
            logs.append(gain - (max(self.of(node).centre, 0) if accepted else 0))
            if measured is not None and self._is_alike(node, measured):
                alike.append(gain - _log_gain(measured))
        rows = int(expected.judged[peers[0].site.id].sum())
        of_rows = _SKETCH_SPREAD * 2 / (rows * len(peers)) ** 0.5
        spread = math.hypot(half, half / len(peers) ** 0.5, of_rows)
        excess = float(np.median(logs)) - self._deviations * spread
        if len(alike) >= model.least_peers:
            spread = math.hypot(model.measured_role, model.measured / len(alike) ** 0.5, of_rows)
            excess = max(excess, float(np.mean(alike)) - self._deviations * spread)
        return math.exp(excess) / (1 + model.narrow / peers[0].site.width)

    def _by_peers(self, node: MatchedTensor) -> Prior:
        """The model's prior, moved towards the gains of the same place in other layers."""
        spread = self._model.spread(node.code_kind)
        peers = self.peers.get((node.role, node.code_kind), [])
        if len(peers) < self._model.least_peers or not self._trusts_peers:
            return Prior(0.0, spread)
        medians = self._expected.gain_medians
        gains = sorted(medians[peer.site.id] for peer in peers if peer is not node)
        trust = 1 / (1 + math.pi / 2 / len(gains))  # A median has π/2 times a mean's variance.
        # Peers never lower the centre, because a prediction is often an upper bound.
        centre = trust * max(math.log(gains[(len(gains) - 1) // 2]), 0)
        return Prior(centre, spread * (1 - trust / 2) ** 0.5, "layers")

    def _is_alike(self, node: MatchedTensor, measured: MeasuredNoise) -> bool:
        """Whether the floor's run was handed about as much error here as the candidate."""
        handed = float(self._expected.predicted_medians[node.site.id]) * measured.gain
        alike = self._model.alike
        return measured.typical > 0 and 1 / alike < handed / measured.typical < alike


def _log_gain(measured: MeasuredNoise) -> float:
    """Use a gain of at least 1 unless the user accepted this run.

    It may share the baseline's kernel and understate noise.
    """
    return math.log(measured.gain if measured.is_accepted else max(measured.gain, 1))
