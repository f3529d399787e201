"""A lane summarizes the tensors that one pass makes on one stream of one device."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerdiff_core.rows import Rows


class Lane(Protocol):
    """`first` is the index, among all the rows of the pass, of a matrix's first row."""

    def add(self, matrix: Tensor, first: int) -> None: ...

    def add_logits(self, matrix: Tensor, first: int) -> None: ...

    def seal(self) -> None: ...

    def collect(self, rows: Rows, top: Rows) -> None:
        """Write this lane's results to their places."""


class Places:
    """Where consecutive results belong among those of the whole pass."""

    def __init__(self) -> None:
        self.firsts: list[int] = []
        self.counts: list[int] = []

    def add(self, first: int, count: int) -> None:
        self.firsts.append(first)
        self.counts.append(count)

    def extend(self, other: "Places") -> None:
        self.firsts += other.firsts
        self.counts += other.counts

    def indices(self) -> NDArray[np.int64]:
        counts = np.array(self.counts, np.int64)
        shifts = np.array(self.firsts, np.int64) - (np.cumsum(counts) - counts)
        return np.repeat(shifts, counts) + np.arange(counts.sum())

    def fill(self, target: Rows, words: NDArray[np.int32]) -> int:
        """Place the results at the start of `words`, and return how many words they took."""
        indices, size = self.indices(), target.itemsize // 4
        used = len(indices) * size
        target.view(np.int32).reshape(-1, size)[indices] = words[:used].reshape(-1, size)
        return used
