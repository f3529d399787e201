"""Every compared token, with the few sites at which it stood out. The evidence holds a sample."""

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.pairing import TokenPair, TokenPairs
from layerdiff_analysis.blame.detect.detector import NodeScore
from layerdiff_analysis.blame.evidence import Evidence, Matrix
from layerdiff_analysis.medians import finite_median

_LEAST_GAIN = 3.0
_SITES_FOR_A_TOKEN = 6
_ENTRY = np.dtype([("site", "<i4"), ("pair", "<i4"), ("gain", "<f4")])


class RowLog:
    def __init__(self, alignment: Alignment) -> None:
        self.pairs = TokenPairs(alignment.candidate_occurrences, alignment.baseline_occurrences)
        self._entries = [np.zeros(0, _ENTRY)]

    def add(self, token_pairs: list[TokenPair], evidence: Evidence, gains: Matrix) -> None:
        evidence.token_pairs["pair"] = np.arange(len(token_pairs)) + len(self.pairs)
        sites = np.flatnonzero((gains > _LEAST_GAIN).any(axis=1))
        high = gains[sites] > _LEAST_GAIN
        lines, columns = np.nonzero(high & (high.cumsum(axis=0) <= _SITES_FOR_A_TOKEN))
        entries = np.zeros(len(lines), _ENTRY)
        entries["site"], entries["pair"] = sites[lines], columns + len(self.pairs)
        entries["gain"] = gains[sites[lines], columns]
        self._entries.append(entries)
        self.pairs.extend(token_pairs)

    def sorted_out(
        self, fault: NodeScore, evidence: Evidence
    ) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """The numbers of the pairs that can be called good or bad, and which of them are bad."""
        sampled = evidence.token_pairs["pair"]
        known, bad = np.zeros((2, len(self.pairs)), bool)
        if len(sampled) < len(self.pairs) and fault.judged.mean() > 0.9:
            entries = np.concatenate(self._entries)
            entries = entries[entries["site"] == fault.node.site.id]
            usual = finite_median(fault.gains[fault.affected]) or 1e6
            bad[entries["pair"][entries["gain"] > min(usual**0.5, 30) * 1.5]] = True
            # The log is of use only if it agrees with the sample.
            known[:] = bad[sampled[fault.affected]].mean() > 0.9
        known[sampled], bad[sampled] = fault.judged, fault.affected
        return np.flatnonzero(known), bad[known]
