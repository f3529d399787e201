"""Digests that tell equal tensors. The calls that share one are the edges of the model's graph."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class Digester:
    """Turns the row hashes of consecutive tensors into one number for each tensor."""

    def __init__(self, counts: Sequence[int], widths: Sequence[int], integer: Sequence[bool]):
        self.counts = np.array(counts, np.int64)
        self.bounds = np.concatenate([[0], np.cumsum(self.counts)])
        within = np.arange(self.bounds[-1]) - np.repeat(self.bounds[:-1], self.counts)
        self._row_keys = _mixed(within.astype(np.uint64) + np.uint64(1))
        kinds = np.array(widths, np.uint64) * np.uint64(2) + np.array(integer, np.uint64)
        self._shape_keys = _mixed(_mixed(kinds) + self.counts.astype(np.uint64))

    def digests(self, hashes: NDArray[np.uint64]) -> list[int]:
        sums = np.zeros(len(hashes) + 1, np.uint64)
        np.cumsum(_mixed(hashes + self._row_keys), out=sums[1:])
        digests: list[int] = (np.diff(sums[self.bounds]) + self._shape_keys).tolist()
        return digests


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
