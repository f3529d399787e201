"""Whether one node adds error. docs/verdicts.md explains the tests and how the limits were set."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame.accepted import MeasuredNoise
from layerdiff_server.analysis.blame.evidence import Evidence, Mark
from layerdiff_server.analysis.medians import finite_median

Flags = NDArray[np.bool_]
Values = NDArray[np.floating]


@dataclass(frozen=True)
class Limits:
    typical: float  # for the median gain of many rows
    single: float  # for the gain of one row alone
    # A fault's error has structure that innocent modules can amplify, as they cannot rounding.
    after_fault: float


SUM = Limits(2.0, 4.0, 1.0)
LIMITS = {
    "linear": Limits(3.2, 9.0, 1.8),
    "activation": Limits(2.8, 9.0, 1.8),
    "row_wise": Limits(3.8, 20.0, 1.8),
    "mixing": Limits(3.8, 12.0, 2.5),
}
_NEAR_TIES = 4.0  # in sharp attention, a row whose top scores are close errs far more than most
_SPREAD = 0.6  # how fast the limit falls from `single` to `typical` as rows add up
_FLIPS_PER_ERROR = 30  # choices that flip, per expert chosen and unit of relative error


@dataclass(eq=False)
class NodeScore:
    node: MatchedTensor
    affected: Flags
    judged: Flags
    gains: Values
    strength: float  # the evidence over the limit


class Judge:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._columns = evidence.token_pairs
        self._order = np.argsort(self._columns["position"], kind="stable")
        ordered = self._columns["position"][self._order]
        # For each column, the last one in that order that its row can read.
        last = np.searchsorted(ordered, self._columns["position"], side="right") - 1
        self._last = np.where(self._columns["causal"], last, len(ordered) - 1)

    def weigh(
        self, node: MatchedTensor, after_fault: bool, noise: MeasuredNoise | None
    ) -> NodeScore | None:
        evidence, at = self.evidence, node.site.id
        own, inherited, marks = evidence.own[at], evidence.inherited[at], evidence.marks[at]
        judged = ~np.isnan(own) & ((marks & int(Mark.EXCUSED)) == 0) & np.isfinite(inherited)
        if node.mixes_rows and np.isinf(inherited).any():
            judged &= (marks & int(Mark.SUM)) != 0  # 0 × NaN spreads it even to earlier rows
        if not judged.any() or not own[judged].any():
            return None
        if node.is_decision:
            return self._flips(node, judged, noise)
        if np.isinf(own[judged]).any():
            return NodeScore(node, judged & np.isinf(own), judged, own, np.inf)

        is_sum = (marks & int(Mark.SUM)) != 0
        mostly_sum = is_sum[judged].mean() > 0.5
        limits = SUM if mostly_sum else LIMITS[node.code_kind]
        floor, usual, worst = self._explained(node, is_sum, after_fault, noise)
        with np.errstate(invalid="ignore"):
            gains = np.where(judged, own / np.maximum(usual, floor), 0)
            lone = np.where(judged, own / np.maximum(worst, floor), 0)
        # A narrow row can cancel to nearly nothing.
        limit_scale = np.full(len(own), 1 + 8 / node.site.width)
        if mostly_sum:  # the other rows have only their gain to go by
            limit_scale[~is_sum] *= LIMITS["row_wise"].single / SUM.single
        sharp = (marks & int(Mark.SHARP)) != 0
        if after_fault:
            above_noise = np.clip(np.log2(np.maximum(usual / floor, 1)) / 2, 0, 1)
            limit_scale *= 1 + (limits.after_fault - 1) * above_noise

        strength, affected = self._groups(node, gains / limit_scale, judged, limits)
        outliers, rows = _outliers(
            lone / limit_scale / np.where(sharp, _NEAR_TIES, 1), judged, limits
        )
        if strength > 1:
            affected = (affected & (gains / limit_scale > limits.typical * 0.6)) | rows
        elif outliers > 1:
            affected = rows
        strength = max(strength, outliers)
        if (
            strength <= 1
            and (scaled := self._scale_error(node, judged, after_fault, noise)) > strength
        ):
            strength, affected = scaled, judged
        if strength <= 1 and (zeros := judged & self._zeros_from_nothing(node))[judged].all():
            strength, affected = np.inf, zeros
        return NodeScore(node, affected, judged, gains, strength)

    def _zeros_from_nothing(self, node: MatchedTensor) -> Flags:
        """No error in its input, short of zeros, makes a product all zeros."""
        sites = [node.site.id, *(source.site.id for source in node.sources)]
        zero = np.isneginf(self.evidence.log_ratio[sites])
        is_product = node.code_kind == "linear" and node.site.width >= 32 and len(sites) > 1
        return np.asarray(zero[0] & ~zero[1:].any(axis=0) & is_product)

    def _explained(
        self, node: MatchedTensor, is_sum: Flags, after_fault: bool, noise: MeasuredNoise | None
    ) -> tuple[Values, Values, Values]:
        """Each row's error as rounding explains it, as its inputs usually do, and at worst."""
        floor: Values = self.evidence.floor[node.site.id]
        inherited = self.evidence.inherited[node.site.id]
        usual = worst = np.where(np.isfinite(inherited), inherited, 0)
        if node.mixes_rows:
            usual, worst = self._with_context(usual)
            if after_fault:  # every row may attend to the one that is broken
                usual = np.maximum(usual, worst / 4)
        # One huge channel can hide a row's error until a norm scales it away.
        worst = np.maximum(worst, finite_median(inherited) or 0)
        if noise:
            floor = np.where(is_sum, np.maximum(floor, noise.own), noise.typical / 1.5)
            usual, worst = usual * max(noise.gain / 1.5, 1), np.maximum(worst, noise.worst / 3)
        return floor, np.where(is_sum, 0, usual), np.where(is_sum, 0, worst)

    def _with_context(self, inherited: Values) -> tuple[Values, Values]:
        """A row that reads others inherits their usual error, and at worst their largest."""
        ordered = inherited[self._order].astype(np.float64)
        mean = (np.cumsum(ordered) / np.arange(1, len(ordered) + 1))[self._last]
        peak = np.maximum.accumulate(ordered)[self._last]
        return np.maximum(inherited, mean).astype(np.float32), peak.astype(np.float32)

    def _groups(
        self, node: MatchedTensor, gains: Values, judged: Flags, limits: Limits
    ) -> tuple[float, Flags]:
        """The strongest case among all rows, each phase, each rank and each late stretch."""
        if gains.max() <= limits.typical / 2:
            return 0.0, judged
        token_pairs = self._columns
        fair = judged & token_pairs["fair"]
        groups = [fair, fair & token_pairs["decode"], fair & ~token_pairs["decode"]]
        if gains.max() > limits.typical:
            ranks = self.evidence.rank[node.site.id]
            groups += [fair & (ranks == rank) for rank in np.unique(ranks[gains > limits.typical])]
            positions = np.sort(token_pairs["position"][fair])
            starts = {positions[len(positions) * (n - 1) // n] for n in (2, 4, 8) if len(positions)}
            groups += [fair & (token_pairs["position"] >= start) for start in sorted(starts)]
        best, chosen = 0.0, judged
        for group in groups:
            if count := int(group.sum()):
                limit = limits.typical + (limits.single - limits.typical) / count**_SPREAD / 1.5
                strength = float(np.sort(gains[group])[(count - 1) // 2]) / limit
                if strength > best and best <= 1:
                    best, chosen = strength, group
        return best, (chosen if chosen is not fair else judged)

    def _scale_error(
        self, node: MatchedTensor, judged: Flags, after_fault: bool, noise: MeasuredNoise | None
    ) -> float:
        """Rounding hardly moves a row's length, so a steady gain shows well below its level."""
        evidence, at = self.evidence, node.site.id
        ratios = evidence.log_ratio[at][judged]
        shift = finite_median(ratios) if len(ratios) >= 8 and node.site.width >= 32 else None
        floor = float(evidence.floor[at][judged].max())
        if shift is None or abs(shift) < floor or node.uncompared_modules:
            return 0.0
        spread = finite_median(np.abs(ratios - shift)) or 0.0
        handed = (
            finite_median(evidence.log_ratio[s.site.id]) for s in node.sources if s.site.is_float
        )
        inherited = finite_median(evidence.inherited[at][judged]) or 0.0
        if after_fault and node.mixes_rows:
            inherited = float(evidence.inherited[at][judged].max())
        limit = max(
            (4.0 if node.mixes_rows else 2.5) * floor,
            4 * spread,
            4 * max((abs(value or 0) for value in handed), default=0),
            # Rows that all attend to one token share its rounding, which looks like a gain.
            (4.0 if node.mixes_rows else 2.0 if after_fault else 0.8) * inherited,
            3 * noise.log_ratio if noise else 0,
        )
        return float(min(abs(shift), abs(np.expm1(shift)))) / limit

    def _flips(self, node: MatchedTensor, judged: Flags, noise: MeasuredNoise | None) -> NodeScore:
        """Near ties flip in proportion to the error in the scores. A broken router flips more."""
        evidence, at = self.evidence, node.site.id
        flipped = judged & (evidence.own[at] > 0)
        error = np.maximum(
            evidence.inherited[at][judged], max(node.unit_roundoff, noise.own if noise else 0)
        )
        expected = float(np.minimum(_FLIPS_PER_ERROR * node.site.width * error, 1).sum())
        strength = int(flipped.sum()) / (expected + 3 * expected**0.5 + 2)
        return NodeScore(node, flipped, judged, np.zeros(len(judged), np.float32), strength)


def _outliers(gains: Values, judged: Flags, limits: Limits) -> tuple[float, Flags]:
    """The strongest case among the n worst rows, for each n. More rows need less gain each."""
    if gains.max() <= limits.typical / 2:  # as in nearly every healthy module
        return 0.0, np.zeros(len(judged), bool)
    ordered = -np.sort(-gains[judged])
    counts = np.arange(1, len(ordered) + 1)
    # The worst of many healthy rows is worse than the worst of few.
    crowd = max(len(ordered) / 64, 1)
    needed = (
        1.3 * limits.typical + (limits.single - 1.3 * limits.typical) / (counts / crowd) ** 0.35
    )
    needed = np.minimum(needed, limits.single * crowd**0.15)
    strengths = ordered / needed
    passing = np.flatnonzero(strengths > 1)
    least = ordered[passing[-1]] if len(passing) else np.inf
    return float(strengths.max()), judged & (gains >= least)
