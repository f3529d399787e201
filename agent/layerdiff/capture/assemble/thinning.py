"""Keeps a long pass within budget. Tokens with the lowest names stay, so two runs keep the same."""

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.assemble.tokens import Places, TokenTable
from layerdiff.capture.trace.views import Axis, TensorView
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import Rows

Mask = NDArray[np.bool_]

NONFINITE_ROWS = 64  # of one tensor's thinned rows; once NaN has spread, it is in all of them
_HIGHEST_NAME = (1 << 64) - 1


class Thinner:
    def __init__(self, tokens: TokenTable, budget: int, one_in: int) -> None:
        self.budget = budget if budget > 0 else 1 << 62
        self._tokens, self._one_in = tokens, max(one_in, 1)
        self._kept: list[Mask] = []
        self._rows: dict[tuple[Axis, int], Mask] = {}

    def may_thin(self, rows: int) -> bool:
        return self._one_in > 1 or rows > self.budget or len(self._tokens.groups[0]) > self.budget

    def lower_budget(self, budget: int) -> None:
        self.budget, self._kept = max(1, min(budget, self.budget)), []

    def kept(self) -> Mask:
        """Which tokens stay. Each group of the table has a budget of its own."""
        self._kept += [self._choose(group) for group in self._tokens.groups[len(self._kept) :]]
        return np.concatenate(self._kept)

    def rows_kept(self, places: Places, count: int) -> Mask:
        rows = np.zeros(count + 1, bool)  # -1 lands in the spare place
        rows[places[self.kept()[: len(places)]]] = True
        return rows[:count]

    def worth_holding(self, views: list[TensorView], rows: Rows) -> Mask:
        """The rows that may still be wanted when these tensors' axes are known."""
        held = is_nonfinite(rows)
        start = 0
        for view in views:
            split = view.split
            part = held[start : start + split.rows]
            part[np.flatnonzero(part)[NONFINITE_ROWS:]] = False
            axes = [axis for axis in (split.token_axis, split.encoder_axis) if axis]
            for axis in axes:
                if (axis, split.rows) not in self._rows:
                    self._rows[axis, split.rows] = self.rows_kept(
                        self._tokens.places(axis), split.rows
                    )
                part |= self._rows[axis, split.rows]
            if not axes or split.rows <= self.budget:
                part[: self.budget] = True
            start += split.rows
        return held

    def _choose(self, tokens: Rows) -> Mask:
        if self._one_in == 1 and len(tokens) <= self.budget:
            return np.ones(len(tokens), bool)
        names, flags = tokens["name"], tokens["flags"]
        real = flags & TokenFlag.PADDING == 0
        # Samples share their names, so without this a model with one row a sample could keep none.
        only = (flags & TokenFlag.ANONYMOUS != 0) & (tokens["position"] == 0)
        kept: Mask = real & (only | (names <= np.uint64(_HIGHEST_NAME // self._one_in)))
        if kept.sum() > self.budget:
            # A sequence's last token is often the only one with logits.
            indices = np.flatnonzero(real)
            last = np.zeros(len(tokens), bool)
            last[indices[np.diff(tokens["sequence"][indices].astype(np.int64), append=-1) != 0]] = 1
            order = np.lexsort((names, ~last, ~kept))
            kept[order[self.budget :]] = False
        return kept


def is_nonfinite(rows: Rows) -> Mask:
    found: Mask = (rows["nan"] | rows["posinf"] | rows["neginf"]) > 0
    return found
