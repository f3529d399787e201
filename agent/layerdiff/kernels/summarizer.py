"""A summarizer takes the tensors that one pass makes on one stream of one device."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerdiff_core.rows import Rows


class Summarizer(Protocol):
    """Tensors are plain, contiguous and not empty. `first` is where their results belong.

    The `add` methods run among the host's torch modes; the others run `isolated`.
    """

    def add(self, tensor: Tensor, width: int, start: int, stop: int, first: int) -> None: ...

    def add_picked(self, tensor: Tensor, width: int, picks: Tensor, first: int) -> None: ...

    def add_logits(self, tensor: Tensor, width: int, first: int) -> None: ...

    def seal(self) -> None: ...

    def collect(self, rows: Rows, top: Rows) -> None:
        """Write this summarizer's results to their places."""


class Places(list[tuple[int, int]]):
    """Where consecutive results belong among those of the whole pass, as (first, count)."""

    def fill(self, target: Rows, words: NDArray[np.int32]) -> NDArray[np.int32]:
        """Place the results at the start of `words`, and return the words after them."""
        if not self:
            return words
        size = target.itemsize // 4
        table = target.view(np.int32).reshape(-1, size)
        if len(self) == 1:
            ((first, count),) = self
            table[first : first + count] = words[: count * size].reshape(-1, size)
            return words[count * size :]
        firsts, counts = np.array(self, np.int64).T
        indices = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        used = len(indices) * size
        table[indices] = words[:used].reshape(-1, size)
        return words[used:]
