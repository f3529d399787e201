"""Each row's error over the error that was predicted for it, now that all rows are known."""

import numpy as np
from numpy.typing import NDArray

from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame import noise
from layerdiff_server.analysis.blame.evidence import Evidence, Mark, Matrix
from layerdiff_server.analysis.medians import row_medians


class Expected:
    """Matrices are [sites, token pairs], as in the evidence."""

    def __init__(
        self, nodes: list[MatchedTensor], evidence: Evidence, rows: NDArray[np.bool_] | None = None
    ) -> None:
        self.nodes, self.evidence = nodes, evidence
        marks, inherited = evidence.marks, evidence.inherited
        self.is_sum = (marks & int(Mark.SUM)) != 0
        self.judged = ~np.isnan(evidence.own) & ((marks & int(Mark.EXCUSED)) == 0)
        self.judged &= np.isfinite(inherited) & (True if rows is None else rows)
        self.usual = np.where(np.isfinite(inherited), inherited, 0)  # of its inputs' errors
        self.worst = self.usual.copy()
        if (mixing := [node.site.id for node in nodes if node.mixes_rows]) and len(
            evidence.token_pairs
        ):
            # 0 × NaN spreads it even to earlier rows.
            spoiled = np.isinf(inherited[mixing]).any(axis=1, keepdims=True)
            self.judged[mixing] &= self.is_sum[mixing] | ~spoiled
            self.usual[mixing], self.worst[mixing] = self._with_context(self.usual[mixing])
        # One huge channel can hide a row's error until a norm scales it away.
        np.fmax(self.worst, row_medians(inherited)[:, None], out=self.worst)
        self._allow_for_massive_rows()
        self._allow_for_shut_rows()
        self.usual[self.is_sum] = self.worst[self.is_sum] = 0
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

    def _allow_for_massive_rows(self) -> None:
        """A matrix that blows some rows up has columns that do so to a few other rows' errors."""
        products = [n for n in self.nodes if n.code_kind == "matrix" and n.sources]
        ids = [node.site.id for node in products]
        with np.errstate(all="ignore"):
            scales = self._scales(products)
            most = np.fmax.reduce(scales, axis=1, initial=0) / row_medians(scales)
        self.worst[ids] *= np.fmin(np.fmax(most / noise.MASSIVE, 1), noise.MASSIVE)[:, None]

    def _allow_for_shut_rows(self) -> None:
        """An activation's few open units may hold all of the error, and little of the signal."""
        activations = [n for n in self.nodes if n.code_kind == "elementwise" and n.sources]
        with np.errstate(all="ignore"):
            rest = np.sqrt(1 / self._scales(activations))  # the prediction has the other half
        self.worst[[node.site.id for node in activations]] *= np.fmin(
            np.fmax(rest, 1), noise.MOST_AMPLIFICATION**0.5
        )

    def _scales(self, nodes: list[MatchedTensor]) -> Matrix:
        """Each row's size over that of the input's row."""
        size = self.evidence.size
        return size[[n.site.id for n in nodes]] / size[[n.sources[0].site.id for n in nodes]]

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
