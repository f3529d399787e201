"""The main test: rows with more error than was predicted, in a group or one by one."""

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.blocks import Flags
from layerdiff_analysis.blame.detect import tails
from layerdiff_analysis.blame.detect.case import Case, Detection

Values = NDArray[np.floating]


class Excess:
    """One node's gains, and the limits that they are held to."""

    def __init__(self, case: Case) -> None:
        self._case = case
        model, node, evidence, at = case.expected.model, case.node, case.expected.evidence, case.at
        self._names = evidence.token_pairs["name"]
        spread = model.spread(node.code_kind)
        usual, worst = case.expected.usual[at], case.expected.worst[at]
        # Code does not respond in proportion to an error that is as large as its input.
        usual, worst = usual * (1 + usual**2), worst * (1 + worst**2)
        if case.measured is not None:
            worst = np.maximum(worst, case.measured.worst / model.one_bad_row)
        is_sum, floor = case.expected.is_sum[at], evidence.floor[at]
        predicted = np.hypot(usual, floor)
        share = usual / predicted
        self.gains = np.where(case.judged, evidence.own[at] / predicted, 0)
        self._lone = np.where(case.judged, evidence.own[at] / np.hypot(worst, floor), 0)

        # Rounding is well known, so the spreads grow with the share of error that is inherited.
        unknown = share if node.code_kind in ("lookup", "matrix") else 1.0 - is_sum
        widened = 1 + (model.after_fault - 1) * case.after_fault * share
        prior, deviations = case.prior, tails.deviations(case.chance)
        known = min(model.rounding, prior.spread)
        self._module = deviations * (known + unknown * (prior.spread - known)) * widened
        self._row = (
            model.row_share * (model.rounding + unknown * (spread - model.rounding)) * widened
        )
        self._alike_row = model.row_share * spread * unknown**2
        is_raised = case.measured and case.measured.is_accepted and prior.centre > 0
        centre = prior.centre * (1.0 if is_raised else unknown)
        self._scale = np.exp(centre) * (1 + model.narrow / node.site.width)
        self._least = self._scale * np.exp(self._module)
        # A row is no outlier if its code can pass on that much error, however seldom it does.
        bound = case.expected.bound[at] * np.exp(deviations * model.rounding)
        self._lone[evidence.own[at] <= bound] = 0

    def detect(self) -> Detection:
        high = self.gains > self._least
        if not high.any():
            return Detection(0.0, self._case.judged)
        pooled, lone = self._in_groups(high), self._one_by_one()
        strength = max(pooled.strength, lone.strength)
        if strength <= 1:
            return Detection(strength, pooled.rows)
        # Rows outside the fair sample are not in any group.
        unsampled = ~self._case.expected.evidence.token_pairs["fair"] & high
        return Detection(strength, lone.rows | ((pooled.rows | unsampled) & (pooled.strength > 1)))

    def _in_groups(self, high: Flags) -> Detection:
        """The first group in which most rows are over their limit, or else the nearest to it."""
        best = Detection(0.0, self._case.judged)
        for group in self._groups(high):
            rows = int(group.sum())
            most = rows // 2 + 1
            tokens = len(np.unique(self._names[group]))
            limits = self._limits(most, rows, (tokens // 2 + 1, tokens))
            strength = _nth_largest((self.gains / limits)[group], most)
            if best.strength <= 1 and strength > best.strength:
                best = Detection(strength, group & (self.gains > np.sqrt(self._least)))
        return best

    def _one_by_one(self) -> Detection:
        """Test the worst 1, 2, 4, … rows, each against the most that it could have inherited."""
        judged, strength = self._case.judged, 0.0
        rows, outliers = int(judged.sum()), np.zeros(len(judged), bool)
        names = self._names[judged][np.argsort(-self._lone[judged])]
        tokens = len(np.unique(names))
        for bad in (1 << n for n in range(int((self._lone > self._least).sum()).bit_length())):
            ratios = self._lone / self._limits(bad, rows, (len(np.unique(names[:bad])), tokens))
            if (found := _nth_largest(ratios[judged], bad)) > 1:
                outliers = ratios > 1
            strength = max(strength, found)
        return Detection(strength, outliers)

    def _limits(self, bad: int, rows: int, distinct: tuple[int, int]) -> Values:
        """The gain that `bad` of so many healthy rows all exceed with the case's chance.

        `distinct` is the same two counts in tokens, since copies of a token amplify error alike.
        """
        # Rounding is independent from row to row. The error that rows inherit is not.
        tail = np.maximum(
            tails.row_tail(bad, rows, self._case.chance) * self._row,
            tails.alike_row_tail(*distinct, self._case.chance) * self._alike_row,
        )
        return np.asarray(self._scale * np.exp(np.hypot(self._module, tail)))

    def _groups(self, high: Flags) -> list[Flags]:
        """All rows, each phase, each rank, and the last half, quarter and eighth."""
        evidence = self._case.expected.evidence
        tokens, ranks = evidence.token_pairs, evidence.rank[self._case.at]
        fair = self._case.judged & tokens["fair"]
        groups = [fair, fair & tokens["decode"], fair & ~tokens["decode"]]
        groups += [fair & (ranks == rank) for rank in np.unique(ranks[high])]
        positions = np.sort(tokens["position"][fair])
        starts = {positions[len(positions) * (n - 1) // n] for n in (2, 4, 8) if len(positions)}
        groups += [fair & (tokens["position"] >= start) for start in sorted(starts)]
        return [group for group in groups if 2 * (group & high).sum() > group.sum()]


def _nth_largest(values: Values, n: int) -> float:
    return float(np.partition(values, -n)[-n])
