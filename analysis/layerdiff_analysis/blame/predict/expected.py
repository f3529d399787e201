"""Each row's error over the error that was predicted for it, now that all rows are known."""

import math

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.evidence import Evidence, Mark, Matrix
from layerdiff_analysis.blame.noise import NOISE, NoiseModel
from layerdiff_analysis.blame.predict.bounds import passed_on_at_most
from layerdiff_analysis.medians import finite_median, row_medians

_MAD_TO_ERROR = 1.86  # from the median absolute deviation to a median's standard error


class Expected:
    """Matrices are [sites, token pairs], as in the evidence.

    A row inherits the `usual` error on average. It may inherit the `worst`, if it reads the one
    row that has it, and its code can pass on no more than the `bound`.
    """

    def __init__(
        self,
        nodes: list[MatchedTensor],
        evidence: Evidence,
        model: NoiseModel = NOISE,
        rows: NDArray[np.bool_] | None = None,
    ) -> None:
        self.nodes, self.evidence, self.model = nodes, evidence, model
        self.is_sum, inherited = evidence.has(Mark.SUM), evidence.inherited
        self.judged = ~np.isnan(evidence.own) & ~evidence.has(Mark.EXCUSED)
        self.judged &= np.isfinite(inherited) & (True if rows is None else rows)
        self.usual = np.where(np.isfinite(inherited), inherited, 0)
        self.worst = self.usual.copy()
        mixing = [node.site.id for node in nodes if node.mixes_rows]
        if mixing and len(evidence.token_pairs):
            # A causal mask does not stop NaN, since 0 × NaN is NaN. Skip all rows if one has it.
            spoiled = np.isinf(inherited[mixing]).any(axis=1, keepdims=True)
            self.judged[mixing] &= self.is_sum[mixing] | ~spoiled
            self.usual[mixing], self.worst[mixing] = self._with_context(self.usual[mixing])
        self.bound = passed_on_at_most(nodes, evidence, model)
        self.usual[self.is_sum] = self.worst[self.is_sum] = self.bound[self.is_sum] = 0
        with np.errstate(all="ignore"):
            self.predicted = np.hypot(self.usual, evidence.floor)
            self.gains = np.where(self.judged, evidence.own / self.predicted, np.nan)
        fair = evidence.token_pairs["fair"]
        self.gain_medians = row_medians(self.gains[:, fair])
        self.error_medians = row_medians(evidence.error[:, fair])
        self.predicted_medians = row_medians(np.where(self.judged, self.predicted, np.nan)[:, fair])
        self.shifts = row_medians(evidence.log_ratio[:, fair & (True if rows is None else rows)])
        self.peaks = np.fmax.reduce(self.gains, axis=1, initial=0)

    def median_gain(self, node: MatchedTensor) -> float | None:
        gain = float(self.gain_medians[node.site.id])
        return gain if gain > 0 and not node.is_choice else None

    def shift_error(self, node: MatchedTensor) -> float:
        """The standard error of the node's shift. Infinite if its rows are too few or narrow."""
        at = node.site.id
        ratios = self.evidence.log_ratio[at][self.judged[at]]
        if len(ratios) < self.model.least_rows or node.site.width < self.model.least_width:
            return math.inf
        # Rounding is independent from row to row, so its mean shrinks with their number.
        deviation = finite_median(np.abs(ratios - self.shifts[at])) or 0.0
        return _MAD_TO_ERROR * deviation / math.sqrt(len(ratios))

    def _with_context(self, inherited: Matrix) -> tuple[Matrix, Matrix]:
        """A row that reads others inherits the RMS of their errors, and at worst their largest."""
        tokens = self.evidence.token_pairs
        order = np.argsort(tokens["position"], kind="stable")
        last = np.searchsorted(tokens["position"][order], tokens["position"], side="right") - 1
        # Rows that were not compared may be as wrong as any that were.
        last = np.where(tokens["causal"] & ~tokens["after_gap"].any(), last, len(order) - 1)
        ordered = inherited[:, order].astype(np.float64)
        rms = np.sqrt(np.cumsum(ordered**2, axis=1) / np.arange(1, len(order) + 1))[:, last]
        peak = np.maximum.accumulate(ordered, axis=1)[:, last]
        return np.maximum(inherited, rms).astype(np.float32), peak.astype(np.float32)
