"""The log-probability that a run gave each of its tokens.

The agent records most of them. Where it did not, as in an import or an older run, a token that
is among the stored top logits of the one before it still has an exact value.
"""

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from layerdiff_core.records import UNMAPPED, Pass, TokenFlag
from layerdiff_core.rows import Rows

# In place of a value: the run computed logits for this token, but did not keep this one.
NOT_KEPT = np.inf
_OPEN_SEQUENCES = 16_384


class LogprobReader:
    """Reads one run's passes in order."""

    def __init__(self) -> None:
        # The top logits after each sequence's last token so far, by root and that token's name.
        self._ends: LRUCache[tuple[str, int], Rows] = LRUCache(_OPEN_SEQUENCES)

    def read(self, item: Pass) -> NDArray[np.float32]:
        """For each token: its log p, `NOT_KEPT`, or NaN if no logits came before it."""
        tokens = item.tokens
        logprobs = np.full(len(tokens), np.nan, np.float32)
        logprobs[: len(item.logprobs)] = item.logprobs
        if not len(tokens) or tokens["flags"][0] & int(TokenFlag.ANONYMOUS):
            return logprobs
        continues = np.append(tokens["previous"][1:] == tokens["name"][:-1], False)
        for slot in np.flatnonzero(~np.roll(continues, 1) & (tokens["previous"] != 0)).tolist():
            top = self._ends.get((item.root, int(tokens["previous"][slot])))
            if top is not None and np.isnan(logprobs[slot]):
                logprobs[slot] = _among(top, tokens["id"][slot : slot + 1])[0]
        for tensor in _logits_of(item):
            rows, top = item.axes[item.layout.tensors[tensor].axis], item.top_of(tensor)
            before = np.flatnonzero(continues & (rows >= 0) & np.isnan(np.roll(logprobs, -1)))
            if len(before):
                logprobs[before + 1] = _among(top[rows[before]], tokens["id"][before + 1])
            for slot in np.flatnonzero(~continues & (rows >= 0) & (tokens["name"] != 0)).tolist():
                self._ends[item.root, int(tokens["name"][slot])] = top[[rows[slot]]]
        without = TokenFlag.PADDING | TokenFlag.ANONYMOUS
        logprobs[(tokens["flags"] & int(without)) != 0] = np.nan
        return logprobs


def _logits_of(item: Pass) -> list[int]:
    """The pass's last tensor of logits, if it has any."""
    with_tops = np.flatnonzero(np.diff(item.layout.top_starts)).tolist()
    return [tensor for tensor in with_tops if item.layout.tensors[tensor].axis != UNMAPPED][-1:]


def _among(top: Rows, ids: NDArray[np.int32]) -> NDArray[np.float32]:
    found = top["ids"] == ids[:, None]
    with np.errstate(invalid="ignore"):
        values = np.where(found, top["values"], 0).sum(axis=1) - top["logsumexp"]
    return np.where(found.any(axis=1) & ~np.isnan(values), values, NOT_KEPT).astype(np.float32)
