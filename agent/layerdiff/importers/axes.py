"""Decides which rows of an imported tensor belong to which tokens."""

import math

import numpy as np
from numpy.typing import NDArray

from layerdiff.importers.token_names import NamedTokens
from layerdiff_core.naming import anonymous_names, seed_name
from layerdiff_core.records import TOKEN, UNMAPPED, TokenFlag
from layerdiff_core.rows import Rows

# More rows than this are not tokens, and every one of them would cost a summary.
_ANONYMOUS_ROWS = 1 << 16
_STATISTICS = "statistics"


class Axes:
    """The tokens of one pass, and the ways in which its tensors' rows follow them."""

    def __init__(self, named: NamedTokens | None, step: int, index: int) -> None:
        self._named = named
        self._tables = [named.table] if named else []
        self._step = step
        # Rows that follow no token compare only between passes that had the same tokens.
        self._place = [seed_name(*named.table["name"].tolist())] if named else []
        self._place += [index] if index else []
        # By what the rows are: the axis, and the token that each row belongs to.
        self._axes: dict[str | int, tuple[int, NDArray[np.int64]]] = {}

    def locate(self, shape: tuple[int, ...], per_token: bool, needed: bool) -> tuple[int, int]:
        """A tensor's axis and row count. Only a `needed` one adds rows that follow no token."""
        found = self._among_tokens(shape) if per_token else None
        if found:
            key, owners = found
        else:
            key = math.prod(shape[:-1]) if per_token else 1
            key = key if key <= _ANONYMOUS_ROWS else 1
            if key not in self._axes and not needed:
                return UNMAPPED, 1
            owners = self._axes[key][1] if key in self._axes else self._add_anonymous(key)
        return self._axes.setdefault(key, (len(self._axes), owners))[0], len(owners)

    def locate_statistics(self) -> int:
        """The axis of the one row that stands for a whole tensor. It matches no real row."""
        if _STATISTICS not in self._axes:
            self._axes[_STATISTICS] = len(self._axes), self._add_anonymous(1, _STATISTICS)
        return self._axes[_STATISTICS][0]

    def tokens(self) -> Rows:
        return np.concatenate([np.zeros(0, TOKEN), *self._tables])

    def matrix(self) -> NDArray[np.int32]:
        """As `Pass.axes`."""
        matrix = np.full((len(self._axes), sum(map(len, self._tables))), -1, np.int32)
        for axis, owners in self._axes.values():
            matrix[axis, owners] = np.arange(len(owners))
        return matrix

    def _among_tokens(self, shape: tuple[int, ...]) -> tuple[str | int, NDArray[np.int64]] | None:
        if not self._named:
            return None
        table, batch = self._named
        count = len(table)
        if shape[: len(batch)] == batch or shape[:1] == (count,) or shape[:2] == (1, count):
            return "all", np.arange(count)
        if len(batch) == 2:
            last = np.arange(batch[1] - 1, count, batch[1])
        else:
            last = np.flatnonzero(np.diff(table["sequence"].astype(np.int64), append=-1))
        if shape[:-1] in ((len(last),), (len(last), 1)):
            return "last", last
        return None

    def _add_anonymous(self, count: int, kind: str = "dump") -> NDArray[np.int64]:
        table = np.zeros(count, TOKEN)
        names = anonymous_names(count, kind, self._step, count, *self._place)
        table["name"] = np.array(names, np.uint64)
        table["previous"][1:] = table["name"][:-1]
        table["id"], table["position"], table["flags"] = -1, np.arange(count), TokenFlag.ANONYMOUS
        if self._named:
            table["sequence"] = self._named.table["sequence"].max() + 1
        first = sum(map(len, self._tables))
        self._tables.append(table)
        return np.arange(first, first + count)
