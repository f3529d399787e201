"""One run's rows for a chunk of token pairs, copied out of their frames."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.occurrences import TokenOccurrence
from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_core.format.whole import whole_tensors
from layerdiff_core.records import Pass
from layerdiff_core.rows import ROW, TOP, Rows

ABSENT = 0  # the pool's first row is all zeros


@dataclass(eq=False)
class Gathered:
    pool: Rows
    index: NDArray[np.int32]  # [rank slots, segment ids, token pairs] into the pool
    ranks: NDArray[np.int32]  # [rank slots, token pairs]; -1 for an empty slot
    tops: dict[int, Rows]  # by site: TOP [token pairs], with a NaN log-sum-exp where absent
    whole: dict[int, NDArray[Any]]  # by place in the pool
    leaves: list[set[str]]  # the innermost modules that ran in each rank slot
    offsets: dict[tuple[int, int], int] = field(default_factory=dict)  # by rank slot and segment id


class Pool:
    """Memory that each chunk uses again, since the system must clear any that is new."""

    def __init__(self) -> None:
        self._rows = np.zeros(1, ROW)

    def rows(self, count: int) -> Rows:
        if count > len(self._rows):
            self._rows = np.zeros(count, ROW)
        return self._rows[:count]


def gather(run: RunIndex, token_pairs: list[list[TokenOccurrence]], pool: Pool) -> Gathered:
    rank_slots = max(map(len, token_pairs))
    ranks = np.full((rank_slots, len(token_pairs)), -1, np.int32)
    wanted: dict[tuple[PassRef, int], list[tuple[int, int]]] = {}
    for token_pair, occurrences in enumerate(token_pairs):
        for rank_slot, occurrence in enumerate(occurrences):
            ranks[rank_slot, token_pair] = occurrence.ref.rank
            for ref, slot in occurrence.parts:
                wanted.setdefault((ref, rank_slot), []).append((token_pair, slot))

    size = 1 + sum(len(ref.structure.tensors) * len(pairs) for (ref, _), pairs in wanted.items())
    index = np.zeros((rank_slots, run.table.segment_count, len(token_pairs)), np.int32)
    result = Gathered(pool.rows(size), index, ranks, {}, {}, [set() for _ in range(rank_slots)])
    filled = 1
    for ref, rank_slot in sorted(wanted, key=lambda key: key[0].frame):
        opened, structure = run.open(ref.frame), ref.structure
        item = opened.frame.passes[ref.index]
        at, slots = np.array(wanted[ref, rank_slot]).T
        rows = item.axes[:, slots].take(structure.axes, axis=0)
        starts = item.layout.row_starts[structure.tensors] + opened.first_row(ref.index)
        if structure.segments.any():
            counts = np.array([item.layout.tensors[t].rows for t in structure.tensors.tolist()])
            starts = starts + structure.segments * counts
        present = rows >= 0
        taken, first = starts[:, None] + rows, filled
        if present.all():
            places = np.arange(first, first + rows.size, dtype=np.int32).reshape(rows.shape)
        else:
            places, taken = np.zeros(rows.shape, np.int32), taken[present]
            places[present] = np.arange(first, first + taken.size)
        filled += taken.size
        opened.rows.take(taken.reshape(-1), result.pool[first:filled])
        is_run = (np.diff(at) == 1).all()  # then NumPy copies whole lines
        cells = (
            (structure.segment_ids, slice(at[0], at[-1] + 1))
            if is_run
            else np.ix_(structure.segment_ids, at)
        )
        index[rank_slot][cells] = places[structure.entries]
        _take_tops(result, item, ref, at, slots)
        if whole := opened.whole(ref.index):
            _take_whole(result, replace(item, whole=whole), ref, rows, places)
    for rank_slot, structure in {(rank_slot, ref.structure) for ref, rank_slot in wanted}:
        result.leaves[rank_slot] |= structure.leaves
        result.offsets |= {(rank_slot, at): offset for at, offset in structure.offsets.items()}
    return result


def as_words(rows: Rows) -> NDArray[np.float32]:
    """NumPy copies plain arrays many times faster than structured ones."""
    return rows.view(np.float32).reshape(len(rows), ROW.itemsize // 4)


def take_rows(pool: Rows, places: NDArray[np.int32]) -> Rows:
    rows: Rows = as_words(pool).take(places, axis=0).view(ROW)[..., 0]
    return rows


def _take_tops(
    result: Gathered, item: Pass, ref: PassRef, at: NDArray[np.intp], slots: NDArray[np.intp]
) -> None:
    for site, tensor in ref.structure.logits:
        if site not in result.tops:
            result.tops[site] = np.zeros(result.index.shape[2], TOP)
            result.tops[site]["logsumexp"] = np.nan
        rows = item.axes[item.layout.tensors[tensor].axis, slots]
        result.tops[site][at[rows >= 0]] = item.top_of(tensor)[rows[rows >= 0]]


def _take_whole(
    result: Gathered, item: Pass, ref: PassRef, rows: NDArray[np.int32], places: NDArray[np.int32]
) -> None:
    tensors = whole_tensors(item)
    structure = ref.structure
    for entry in np.flatnonzero(np.isin(structure.tensors, list(tensors))).tolist():
        tensor, segment = int(structure.tensors[entry]), int(structure.segments[entry])
        widths = [part.width for part in item.layout.tensors[tensor].segments]
        start = sum(widths[:segment])
        present = rows[entry] >= 0
        values = tensors[tensor][rows[entry][present], start : start + widths[segment]]
        result.whole.update(zip(places[entry][present].tolist(), values, strict=True))
