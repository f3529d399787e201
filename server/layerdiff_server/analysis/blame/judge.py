"""Whether one node adds error: its rows' gains against what the model of noise allows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame import noise
from layerdiff_server.analysis.blame.evidence import Mark
from layerdiff_server.analysis.blame.expected import Expected
from layerdiff_server.analysis.blame.floors import Floor, MeasuredNoise, PassedRuns
from layerdiff_server.analysis.medians import finite_median

Flags = NDArray[np.bool_]
Values = NDArray[np.floating]
LEAST_PEERS = 4
_MAD_TO_ERROR = 1.86  # from the median absolute deviation to a median's standard error
_ALIKE = 2.0  # a floor measured at an error this many times another says little of that one
_LEAST_ROWS, _LEAST_WIDTH = 8, 32  # for a statement about rows' lengths


@dataclass(eq=False)
class NodeScore:
    node: MatchedTensor
    affected: Flags
    judged: Flags
    gains: Values
    strength: float  # the evidence over the limit
    smallest: float = math.inf  # the least error that it could add to every row and be seen


class Prior(NamedTuple):
    """Where a healthy node's median gain lies, in the logarithm."""

    centre: float
    spread: float
    source: str = "model"


class Judge:
    def __init__(
        self,
        expected: Expected,
        floor: Floor | PassedRuns | None,
        rate: float = noise.FALSE_ALARM_RATE,
        trusts_peers: bool = True,
    ) -> None:
        self.expected, self.evidence, self._floor = expected, expected.evidence, floor
        self.rate, self._trusts_peers = rate, trusts_peers
        has_rows = expected.judged.any(axis=1)
        tested = max(int(has_rows.sum()), 1)
        self.chance = rate * (1 - noise.CHOICES_SHARE) / tested / noise.TESTS_PER_TENSOR
        choices = max(int(has_rows[[n.site.id for n in expected.nodes if n.is_choice]].sum()), 1)
        self._choice_deviations = noise.deviations(rate * noise.CHOICES_SHARE / choices)
        self._deviations = noise.deviations(self.chance)
        self.peers: dict[tuple[object, ...], list[MatchedTensor]] = {}
        for node in expected.nodes:
            if expected.median_gain(node):
                self.peers.setdefault((node.role, node.code_kind), []).append(node)
        self.sources: set[str] = set()  # of the priors that were used
        self._has_rows = has_rows.tolist()

    def weigh(self, node: MatchedTensor, after_fault: bool) -> NodeScore | None:
        at, expected = node.site.id, self.expected
        if not self._has_rows[at]:
            return None
        own, judged = self.evidence.own[at], expected.judged[at]
        if node.is_choice:
            return self._flips(node, after_fault)
        if np.isinf(expected.peaks[at]):
            return NodeScore(node, judged & np.isinf(own), judged, own, np.inf)
        measured = self.measured(node)
        prior = self.prior(node, measured)
        score = NodeScore(node, judged, judged, expected.gains[at], 0.0)
        usual = float(expected.predicted_medians[at])
        widened = noise.NOISE[node.code_kind].after_fault if after_fault else 1.0
        limit = math.exp(prior.centre + self._deviations * prior.spread * widened)
        score.smallest = usual * max(limit**2 - math.exp(2 * prior.centre), 0) ** 0.5
        # No healthy module is held to less than this, so most need no closer look.
        if expected.peaks[at] > math.exp(
            min(prior.centre, 0) + self._deviations * noise.ROUNDING.module
        ):
            self._test_rows(score, prior, measured, after_fault)
        if (
            score.strength <= 1
            and (scaled := self._steady_gain(node, after_fault, measured)) > score.strength
        ):
            score.strength, score.affected = scaled, judged
        if (
            score.strength <= 1
            and expected.error_medians[at] > 0.99
            and self._zeros_from_nothing(node)[judged].all()
        ):
            score.strength, score.affected = np.inf, judged
        if score.strength <= 1 and not after_fault and self._is_broken(node):
            score.strength, score.affected = 2.0, judged & (own > noise.BROKEN)
        return score

    def measured(self, node: MatchedTensor) -> MeasuredNoise | None:
        return self._floor.at(node) if self._floor else None

    def prior(self, node: MatchedTensor, measured: MeasuredNoise | None) -> Prior:
        """From the model, moved towards the same place in other layers, or from a floor."""
        model, expected = noise.NOISE[node.code_kind], self.expected
        prior = Prior(0.0, math.hypot(model.role, model.module))
        peers = self.peers.get((node.role, node.code_kind), [])
        if len(peers) >= LEAST_PEERS and self._trusts_peers:
            gains = sorted(
                expected.gain_medians[peer.site.id] for peer in peers if peer is not node
            )
            trust = model.role**2 / (model.role**2 + model.module**2 * math.pi / 2 / len(gains))
            # Peers that err less than predicted say little: a prediction is often an upper bound.
            centre = trust * max(math.log(gains[(len(gains) - 1) // 2]), 0)
            prior = Prior(centre, (model.module**2 + (1 - trust) * model.role**2) ** 0.5, "layers")
        if measured is not None and measured.is_accepted:
            raised = math.hypot(
                1, measured.excess / float(expected.predicted_medians[node.site.id] or 1)
            )
            prior = prior._replace(centre=max(prior.centre, math.log(max(raised, measured.gain))))
        if measured is not None and self.is_alike(node, measured):
            tight = Prior(_log_gain(measured), noise.MEASURED, "measured")
            prior = min(prior, tight, key=lambda each: each.centre + self._deviations * each.spread)
        self.sources.add(prior.source)
        return prior

    def is_alike(self, node: MatchedTensor, measured: MeasuredNoise) -> bool:
        """Whether the floor's run was handed about as much error here as the candidate."""
        handed = float(self.expected.predicted_medians[node.site.id]) * measured.gain
        return measured.typical > 0 and 1 / _ALIKE < handed / measured.typical < _ALIKE

    def role_strength(self, peers: list[MatchedTensor]) -> float:
        """A small fault in every layer moves all their gains, and healthy modules do not agree."""
        model, logs, alike = noise.NOISE[peers[0].code_kind], [], []
        for node in peers:
            gain, measured = math.log(self.expected.gain_medians[node.site.id]), self.measured(node)
            accepted = measured is not None and measured.is_accepted
            logs.append(gain - (max(self.prior(node, measured).centre, 0) if accepted else 0))
            if measured is not None and self.is_alike(node, measured):
                alike.append(gain - _log_gain(measured))
        rows = int(self.expected.judged[peers[0].site.id].sum())
        of_rows = noise.SKETCH_SPREAD * 2 / (rows * len(peers)) ** 0.5
        spread = math.hypot(model.role, model.module / len(peers) ** 0.5, of_rows)
        excess = float(np.median(logs)) - self._deviations * spread
        if len(alike) >= LEAST_PEERS:
            spread = math.hypot(noise.MEASURED_ROLE, noise.MEASURED / len(alike) ** 0.5, of_rows)
            excess = max(excess, float(np.mean(alike)) - self._deviations * spread)
        return math.exp(excess) / (1 + noise.NARROW / peers[0].site.width)

    def _test_rows(
        self, score: NodeScore, prior: Prior, measured: MeasuredNoise | None, after_fault: bool
    ) -> None:
        node, judged, evidence = score.node, score.judged, self.evidence
        at, model = node.site.id, noise.NOISE[node.code_kind]
        own, floor, is_sum = evidence.own[at], evidence.floor[at], self.expected.is_sum[at]
        usual, worst = self.expected.usual[at], self.expected.worst[at]
        if after_fault and node.mixes_rows:
            coherent = self._cancellation(node)
            usual, worst = np.maximum(usual, worst / noise.ONE_BAD_ROW) * coherent, worst * coherent
        # An input that is far off says little about the output.
        usual, worst = (e * (1 + np.minimum(e / noise.FAR_OFF, 4) ** 2) for e in (usual, worst))
        if measured is not None:
            worst = np.maximum(worst, measured.worst / noise.ONE_BAD_ROW)
        predicted = np.hypot(usual, floor)
        # Rounding alone is well known. The more of a row's error is amplified, the less is.
        unknown = usual / predicted if node.code_kind in noise.BOUNDED_ROUNDING else 1.0 - is_sum
        widened = 1 + (model.after_fault - 1) * after_fault * usual / predicted
        known = min(math.hypot(noise.ROUNDING.role, noise.ROUNDING.module), prior.spread)
        module = self._deviations * (known + unknown * (prior.spread - known)) * widened
        row = (noise.ROUNDING.row + unknown * (model.row - noise.ROUNDING.row)) * widened
        centre = prior.centre * (
            1.0 if measured and measured.is_accepted and prior.centre > 0 else unknown
        )
        scale = np.exp(centre) * (1 + noise.NARROW / node.site.width)

        def limits(bad: int, rows: int) -> Values:
            tail = noise.row_tail(bad, rows, self.chance) * row
            alike = noise.alike_row_tail(bad, rows, self.chance) * model.row
            if node.code_kind in noise.WEIGHTED:
                tail = np.maximum(tail, alike * (usual / predicted) ** 2)
            elif node.mixes_rows and 2 * bad <= rows:  # they may attend to the same few keys
                tail = np.maximum(tail, alike * ~is_sum)
            return np.asarray(scale * np.exp(np.hypot(module, tail)))

        with np.errstate(all="ignore"):
            score.gains = gains = np.where(judged, own / predicted, 0)
            sharp = np.where(evidence.marks[at] & int(Mark.SHARP), noise.NEAR_TIES, 1)
            lone = np.where(judged, own / np.hypot(worst, floor) / sharp, 0)
            least = scale * np.exp(module)
            if not (gains > least).any():
                return
            for group in self._groups(node, gains > least, judged, usual == 0):
                rows = int(group.sum())
                strength = _nth_largest((gains / limits(rows // 2 + 1, rows))[group], rows // 2 + 1)
                if strength > score.strength and score.strength <= 1:
                    score.strength, score.affected = strength, group & (gains > np.sqrt(least))
            rows, outliers = int(judged.sum()), np.zeros(len(own), bool)
            pooled = score.strength > 1
            for bad in (1 << n for n in range(int((lone > least).sum()).bit_length())):
                ratios = lone / limits(bad, rows)
                if (strength := _nth_largest(ratios[judged], bad)) > 1:
                    outliers = ratios > 1
                score.strength = max(score.strength, strength)
        if score.strength > 1:
            # Rows outside the fair sample are not in any group.
            unsampled = ~evidence.token_pairs["fair"] & (gains > least)
            score.affected = outliers | ((score.affected | unsampled) & pooled)

    def _groups(self, node: MatchedTensor, high: Flags, judged: Flags, exact: Flags) -> list[Flags]:
        """All rows, each phase, each rank, each late stretch, and those whose inputs are equal."""
        tokens, ranks = self.evidence.token_pairs, self.evidence.rank[node.site.id]
        fair = judged & tokens["fair"]
        groups = [fair, fair & tokens["decode"], fair & ~tokens["decode"], fair & exact]
        groups += [fair & (ranks == rank) for rank in np.unique(ranks[high])]
        positions = np.sort(tokens["position"][fair])
        starts = {positions[len(positions) * (n - 1) // n] for n in (2, 4, 8) if len(positions)}
        groups += [fair & (tokens["position"] >= start) for start in sorted(starts)]
        return [group for group in groups if 2 * (group & high).sum() > group.sum()]

    def _cancellation(self, node: MatchedTensor) -> float:
        """An average of rows is smaller than they are. A fault's errors may not shrink with it."""
        size = self.evidence.size
        made = [n for n in node.sources if n.site.main and n.site.call.parent is node.owner]
        given = [
            finite_median(size[n.site.id]) or 0 for n in made or node.sources if n.site.is_float
        ]
        ratio = min(given, default=0) / (finite_median(size[node.site.id]) or math.inf)
        return math.sqrt(min(max(ratio, 1), noise.MOST_AMPLIFICATION))

    def _is_broken(self, node: MatchedTensor) -> bool:
        at, judged = node.site.id, self.expected.judged[node.site.id]
        if not (self.expected.error_medians[at] > noise.BROKEN and node.site.width >= _LEAST_WIDTH):
            return False
        is_sharp = (judged & (self.evidence.marks[at] & int(Mark.SHARP) != 0)).any()
        measured = self.measured(node)
        return bool(is_sharp and not (measured and measured.is_accepted))

    def _zeros_from_nothing(self, node: MatchedTensor) -> Flags:
        """No error in its input, short of zeros, makes a product all zeros."""
        sites = [node.site.id, *(source.site.id for source in node.sources)]
        zero = np.isneginf(self.evidence.log_ratio[sites])
        is_product = node.code_kind == "matrix" and node.site.width >= _LEAST_WIDTH
        return np.asarray(zero[0] & ~zero[1:].any(axis=0) & is_product)

    def _steady_gain(
        self, node: MatchedTensor, after_fault: bool, measured: MeasuredNoise | None
    ) -> float:
        """Rounding hardly moves a row's length, so a steady gain shows well below its level."""
        evidence, at = self.evidence, node.site.id
        shift, judged = float(self.expected.shifts[at]), self.expected.judged[at]
        if (
            not abs(shift) > node.unit_roundoff
            or node.uncompared_modules
            or node.site.width < _LEAST_WIDTH
        ):
            return 0.0
        ratios = evidence.log_ratio[at][judged]
        if len(ratios) < _LEAST_ROWS:
            return 0.0
        handed = [self.expected.shifts[n.site.id] for n in node.sources if n.site.is_float]
        inherited = finite_median(evidence.inherited[at][judged]) or 0.0
        if node.mixes_rows:  # rows that all attend to one token share its error
            inherited = noise.STEADY_GAIN * (
                evidence.inherited[at][judged].max() if after_fault else inherited
            )
        # Rounding is independent from row to row, so its mean shrinks with their number.
        deviation = finite_median(np.abs(ratios - shift)) or 0.0
        scatter = _MAD_TO_ERROR * deviation / len(ratios) ** 0.5
        floor = finite_median(evidence.floor[at][judged]) or 0.0
        others = (
            np.fmax.reduce(np.abs(handed), initial=0),
            measured.log_ratio if measured else 0,
            0.6 * (max(node.unit_roundoff, floor**2) if node.code_kind == "mixing" else floor),
        )
        limit = max(noise.STEADY_GAIN * max(others), inherited * (2.0 if after_fault else 0.8))
        if node.code_kind in noise.WEIGHTED:  # weights can turn inherited error into length
            limit = max(limit, noise.STEADY_SCATTER * deviation)
        limit = math.hypot(limit, self._deviations * scatter)
        return float(min(abs(shift), abs(math.expm1(min(shift, 10)))) / limit)

    def _flips(self, node: MatchedTensor, after_fault: bool) -> NodeScore:
        """Near ties flip in proportion to the error in the scores. A broken router flips more."""
        evidence, at = self.evidence, node.site.id
        judged = self.expected.judged[at]
        flips = np.where(judged, evidence.own[at], 0)
        gains = np.where(judged, flips / np.fmax(evidence.floor[at], 1e-3), 0)
        if (no_tie := judged & ((evidence.marks[at] & int(Mark.NO_TIE)) != 0)).any():
            return NodeScore(node, no_tie, judged, gains, 1.0 + no_tie.sum())
        measured = self.measured(node)
        spread = noise.FLIPS_SPREAD * (noise.NOISE["mixing"].after_fault if after_fault else 1)
        expected = spread * float(np.nansum(evidence.floor[at][judged]))
        if measured is not None:
            expected = max(expected, 2 * measured.flips * judged.sum())
        # A Poisson count of bursts: one near tie between groups of experts flips several picks.
        burst, z = max(float(flips @ flips / max(flips.sum(), 1)), 1), self._choice_deviations
        limit = expected + z * (burst * expected) ** 0.5 + burst * (z * z + 2) / 6
        return NodeScore(node, flips > 0, judged, gains, float(flips.sum()) / limit)


def _nth_largest(values: Values, n: int) -> float:
    return float(np.partition(values, -n)[-n])


def _log_gain(measured: MeasuredNoise) -> float:
    """A run that nobody vouched for may have shared a kernel, and so its rounding, by luck."""
    return math.log(measured.gain if measured.is_accepted else max(measured.gain, 1))
