"""Keeps a long pass within budget. Tokens with the lowest names stay, so two runs keep the same."""

from typing import TYPE_CHECKING

import numpy as np

from layerdiff.capture.trace.shapes import Axis
from layerdiff.capture.trace.tokens import NONFINITE_ROWS, Mask, Places, TokenTable, by_priority
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import Rows

if TYPE_CHECKING:
    from layerdiff.capture.trace.views import TensorView

_HIGHEST_NAME = (1 << 64) - 1


class Thinner:
    def __init__(self, tokens: TokenTable, budget: int, one_in: int, chosen: bool) -> None:
        self._chosen = chosen  # the pass's own tokens were thinned before they were read
        self.budget = budget if budget > 0 else 1 << 62
        self._tokens, self._one_in = tokens, max(one_in, 1)
        self._kept: list[Mask] = []
        self._allowed: Mask | None = None
        self._rows: dict[tuple[Axis, int], Mask] = {}

    def may_thin(self, rows: int) -> bool:
        too_many = not self._chosen and len(self._tokens.groups[0]) > self.budget
        return self._one_in > 1 or rows > self.budget + NONFINITE_ROWS * self._chosen or too_many

    def restrict(self, kept: Mask) -> None:
        """Leave out more tokens. The mask covers the whole table."""
        self._allowed = kept

    def lower_budget(self, budget: int) -> None:
        self.budget, self._kept, self._chosen = max(1, min(budget, self.budget)), [], False

    def kept(self) -> Mask:
        """Which tokens stay. Each group of the table has a budget of its own."""
        self._kept += [self._choose(group) for group in self._tokens.groups[len(self._kept) :]]
        kept = np.concatenate(self._kept)
        return kept if self._allowed is None else kept & self._allowed

    def rows_kept(self, places: Places, count: int) -> Mask:
        rows = np.zeros(count + 1, bool)  # -1 lands in the spare place
        rows[places[self.kept()[: len(places)]]] = True
        return rows[:count]

    def worth_holding(self, views: "list[TensorView]", rows: Rows) -> Mask:
        """The rows that may still be wanted when these tensors' axes are known."""
        held = is_nonfinite(rows)
        start = 0
        for view in views:
            split = view.split
            part = held[start : start + split.rows]
            part[np.flatnonzero(part)[NONFINITE_ROWS:]] = False
            known = (split.token_axis, split.encoder_axis)
            axes = [axis._replace(subset=split.subset) for axis in known if axis]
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
        within = len(tokens) <= self.budget or (self._chosen and tokens is self._tokens.groups[0])
        if self._one_in == 1 and within:
            return np.ones(len(tokens), bool)
        names, flags = tokens["name"], tokens["flags"]
        real = flags & TokenFlag.PADDING == 0
        # Keep each sample's first row. Samples share names, so thinning could drop them all.
        only = (flags & TokenFlag.ANONYMOUS != 0) & (tokens["position"] == 0)
        kept: Mask = real & (only | (names <= np.uint64(_HIGHEST_NAME // self._one_in)))
        if not within:
            kept[by_priority(tokens, real, kept)[self.budget :]] = False
        return kept


def is_nonfinite(rows: Rows) -> Mask:
    found: Mask = (rows["nan"] | rows["posinf"] | rows["neginf"]) > 0
    return found
