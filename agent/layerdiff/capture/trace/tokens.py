"""A pass's tokens, and the axes that lead from them to rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.model.grid import Grid
from layerdiff.capture.trace.shapes import Axis, Subset
from layerdiff_core.naming import anonymous_names, seed_name
from layerdiff_core.records import TOKEN, TokenFlag
from layerdiff_core.rows import Rows

Places = NDArray[np.int32]  # each token's row, or -1
Mask = NDArray[np.bool_]
NONFINITE_ROWS = 64  # kept beyond the budget; once NaN has spread, it is in every row
_BY_PLACE = ("dump", "statistics")


class Picks(NamedTuple):
    """The chosen tokens behind a subset, and their rows in the whole tensor, in rising order."""

    tokens: NDArray[np.int64]
    rows: NDArray[np.int64]


class TokenTable:
    """The fed tokens, then a group of anonymous ones for each axis that needs its own.

    `place` joins the step in the names of dumped rows.
    """

    def __init__(self, fed: Rows, grid: Grid, step: int, place: tuple[int, ...] = ()) -> None:
        self.groups = [fed]
        self._grid, self._step, self._place = grid, step, place
        self._starts: dict[Axis, int] = {}
        self._count = len(fed)
        self.picks: dict[Subset, Picks] = {}

    def __len__(self) -> int:
        return self._count

    @property
    def table(self) -> Rows:
        return self.groups[0] if len(self.groups) == 1 else np.concatenate(self.groups)

    def places(self, axis: Axis) -> Places:
        """Each token's row. If the table grows later, `widened` extends the result."""
        if axis.subset is not None:
            return self._within(axis.subset, self.places(axis._replace(subset=None)))
        batch, length = self._grid.batch, self._grid.length
        if axis.kind == "inner_transposed":
            places = self.places(axis._replace(kind="inner"))
            return np.where(places < 0, -1, places % axis.size * batch + places // axis.size)
        if axis.kind in ("samples", "patches", "inner", *_BY_PLACE):
            if axis not in self._starts:
                self._add_anonymous(axis)
            groups = batch if axis.kind in ("samples", "inner") else 1
            return self._run(self._starts[axis], axis.size * groups)
        if axis.kind == "encoder":
            return self._run(batch * length, batch * self._grid.encoder_length)
        places = self._run(0, batch * length)
        if axis.kind == "tokens":
            return places
        own = places[: batch * length]
        item, column = np.divmod(own, length)
        if axis.kind == "broadcast":
            own[:] = column
        elif axis.kind == "transposed":
            own[:] = column * batch + item
        elif axis.kind == "tail":
            column -= length - axis.size
            own[:] = np.where(column >= 0, item * axis.size + column, -1)
        elif axis.kind == "last":
            tokens = self.groups[0][: len(own)]
            real = np.flatnonzero(tokens["flags"] & TokenFlag.PADDING == 0)
            ends = real[np.diff(tokens["sequence"][real].astype(np.int64), append=-1) != 0]
            own[:] = -1
            own[ends] = tokens["sequence"][ends]
        elif axis.stripe is not None:
            shape, dimension, start = axis.stripe
            held = np.take(own.reshape(shape), range(start, start + axis.size), dimension)
            own[:] = -1
            own[held.reshape(-1)] = np.arange(held.size)
        else:  # pooled: the name of a bidirectional sequence's first token stands for all of it
            tokens = self.groups[0][: len(own)]
            first = (tokens["position"] == 0) & (tokens["flags"] & TokenFlag.PADDING == 0)
            own[:] = np.where(first, item, -1) if first.sum() <= batch else -1
        return places

    def tokens_of(self, axis: Axis, rows: int) -> Rows:
        """The token of each of a tensor's rows. The name is 0 for a row of no token."""
        places = self.places(axis)
        table = self.table[: len(places)]
        real = (table["flags"] & TokenFlag.PADDING == 0) & (places >= 0) & (places < rows)
        tokens = np.zeros(rows, table.dtype)
        tokens[places[real][::-1]] = table[real][::-1]  # a shared row is the first token's
        return tokens

    def widened(self, places: Places) -> Places:
        missing = self._count - len(places)
        return np.pad(places, (0, missing), constant_values=-1) if missing else places

    def _within(self, subset: Subset, places: Places) -> Places:
        if subset.axis is None:
            return np.where(places < subset.size, places, -1)
        tokens, rows = self.picks[subset]
        tokens = tokens[np.isin(places[tokens], rows)]
        within = np.full(len(places), -1, np.int32)
        within[tokens] = np.searchsorted(rows, places[tokens])
        return within

    def _run(self, start: int, count: int) -> Places:
        places = np.full(self._count, -1, np.int32)
        part = places[start : start + count]
        part[:] = np.arange(len(part))
        return places

    def _add_anonymous(self, axis: Axis) -> None:
        count = axis.size
        if axis.kind in _BY_PLACE:
            samples, names = 1, anonymous_names(count, axis.kind, self._step, count, *self._place)
        else:
            samples = 1 if axis.kind == "patches" else self._grid.batch
            names = anonymous_names(count, count)
        group = np.zeros((samples, count), TOKEN)
        group["name"] = np.array(names, np.uint64)
        group["previous"][:, 1:] = group["name"][:, :-1]
        group["id"], group["flags"] = -1, TokenFlag.ANONYMOUS
        group["position"], group["sequence"] = np.arange(count), np.arange(samples)[:, None]
        if axis.kind in _BY_PLACE and len(self.groups[0]):
            group["sequence"] = self.groups[0]["sequence"].max() + 1
        if axis.kind == "inner":
            # Named by all of its batch row, so rows match only under the same padding.
            fed = self.groups[0][: samples * self._grid.length].reshape(samples, -1)
            seeds = [
                seed_name("inner", row.tobytes().hex()) for row in np.ascontiguousarray(fed["name"])
            ]
            group["name"] ^= np.array(seeds, np.uint64)[:, None]
            group["previous"][:, 1:], group["sequence"] = (
                group["name"][:, :-1],
                fed["sequence"][:, -1:],
            )
        self._starts[axis] = self._count
        self.groups.append(group.reshape(-1))
        self._count += group.size


def by_priority(tokens: Rows, real: Mask, wanted: Mask) -> NDArray[np.int64]:
    """The wanted tokens, in the order in which a budget keeps them. All runs agree on it."""
    # Each sequence's last token comes first, since it is often the only one with logits.
    indices, last = np.flatnonzero(real), np.zeros(len(tokens), bool)
    last[indices[np.diff(tokens["sequence"][indices].astype(np.int64), append=-1) != 0]] = True
    chosen = np.flatnonzero(wanted)
    return chosen[np.lexsort((tokens["name"][chosen], ~last[chosen]))]


def find_rows(
    hashes: NDArray[np.uint64], source: NDArray[np.uint64], places: Places, tokens: Rows
) -> Places:
    """Whose rows these are, as far as they were picked from the source's."""
    wanted: dict[int, list[int]] = {}
    for row, value in enumerate(hashes.tolist()):
        wanted.setdefault(value, []).append(row)
    present = np.flatnonzero(places >= 0)
    present = present[np.isin(source[places[present]], hashes)]
    holders: dict[int, list[int]] = {}
    for token, value in zip(present.tolist(), source[places[present]].tolist(), strict=True):
        holders.setdefault(value, []).append(token)
    found = np.full(len(places), -1, np.int32)
    for value, rows in wanted.items():
        candidates = holders.get(value, [])
        # Equal rows are told apart by order. With fewer rows than tokens, that is a guess unless
        # the tokens have one name; with more, a token has several rows.
        if len(candidates) == len(rows) or (
            len(candidates) > len(rows) and len(set(tokens["name"][candidates].tolist())) == 1
        ):
            found[candidates[: len(rows)]] = rows
    return found
