"""Which rows of a pass are read at all. Time, memory and bytes then follow the rows kept."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from layerdiff.capture.model.adapter import Tokens
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.trace.shapes import Axis, Subset
from layerdiff.capture.trace.tokens import NONFINITE_ROWS, Mask, Picks, TokenTable, by_priority
from layerdiff.capture.trace.views import TensorView, subset_view
from layerdiff.kernels.streams import upload
from layerdiff.kernels.tensors import as_matrix, isolated

FEWEST_TOKENS = 64  # a full queue never thins a pass below this
_LAST = Axis("last")


class RowChoice:
    """Made and used on the model's thread. The background thread reads it once the pass ends."""

    def __init__(self, preview: Tokens, grid: Grid, budget: int) -> None:
        table = preview.table[: grid.batch * grid.length]
        self._wanted = preview.wanted(table)
        self._order = by_priority(table, self._wanted, self._wanted)[:budget]
        self.count = len(self._order)  # those after it in the order were added for their NaN
        self.is_thinned = self.count < self._wanted.sum()
        self.picks: dict[Subset, Picks] = {}
        self._most = self.count + NONFINITE_ROWS
        self._tokens = TokenTable(table, grid, 0)
        self._sequences = int(table["sequence"].max(initial=0)) + 1
        self._uploaded: dict[tuple[Subset, torch.device], torch.Tensor] = {}

    def lower(self, budget: int) -> None:
        if budget < self.count:
            self._order, self.count, self.is_thinned = self._order[:budget], budget, True
            self._most = 0  # add no more tokens, since subsets are cached by their size

    def kept(self, size: int) -> Mask:
        """Which of `size` tokens stay: the chosen ones, and all after the pass's own."""
        kept = np.arange(size) >= len(self._wanted)
        kept[self._order[: self.count]] = True
        return kept

    def narrow(self, view: TensorView, most_rows: int = 0, continues: bool = False) -> TensorView:
        """The view of the rows to read. `most_rows` also limits tensors with no token axis."""
        split = view.split
        axis = split.token_axis if most_rows or not split.encoder_axis else None
        if continues and axis is None and split.rows == self._sequences:
            axis = _LAST
        if axis is not None and axis.kind != "dump":
            subset = Subset(axis, len(self._order))
            rows = len(self._pick(subset).rows)
        elif split.encoder_axis and not most_rows:
            return view
        else:
            rows = min(split.rows, most_rows or max(self.count, FEWEST_TOKENS))
            subset = Subset(None, rows)
        return view if rows == split.rows else subset_view(view, subset, rows)

    def rows_of(self, subset: Subset) -> NDArray[np.int64]:
        return np.arange(subset.size) if subset.axis is None else self.picks[subset].rows

    def rows_on(self, device: torch.device, subset: Subset) -> torch.Tensor:
        if (subset, device) not in self._uploaded:
            self._uploaded[subset, device] = isolated(upload)(self.rows_of(subset), device)
        return self._uploaded[subset, device]

    def free_device_memory(self) -> None:
        self._uploaded.clear()

    @isolated
    def add_nonfinite(self, tensor: torch.Tensor, view: TensorView) -> None:
        """Choose thinned tokens whose rows hold NaN or Inf. Only a CPU can look without waiting."""
        axis, room = view.split.token_axis, self._most - len(self._order)
        if room <= 0 or axis is None or not self.is_thinned or tensor.dtype not in _SUMMED:
            return
        sums = as_matrix(tensor, view.width).sum(1, dtype=_SUMMED[tensor.dtype])
        if not (finite := sums.isfinite()).all():
            bad = np.isin(self._tokens.places(axis), np.flatnonzero(~finite.numpy())) & self._wanted
            bad[self._order] = False
            self._order = np.append(self._order, np.flatnonzero(bad)[:room])

    def _pick(self, subset: Subset) -> Picks:
        if subset not in self.picks:
            assert subset.axis is not None
            tokens = self._order[: subset.size]
            rows = self._tokens.places(subset.axis)[tokens].astype(np.int64)
            self.picks[subset] = Picks(tokens[rows >= 0], np.unique(rows[rows >= 0]))
        return self.picks[subset]


# The dtype in which each is summed without overflow.
_SUMMED = {
    torch.float32: None,
    torch.float64: None,
    torch.bfloat16: None,
    torch.float16: torch.float32,
}
