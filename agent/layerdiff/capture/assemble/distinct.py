"""The distinct tensors of a pass, gathered as its chunks arrive, so that memory stays bounded."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.assemble.thinning import Thinner
from layerdiff.capture.trace.tape import Chunk
from layerdiff.capture.trace.views import TensorView
from layerdiff_core.rows import ROW, TOP, Rows

# Only decode steps repeat, and their logs are short in rows.
CACHED_ROWS = 100_000
_MANY_ROWS = 5000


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


class CallLog:
    """A log, and the summaries that it stands for. Equal logs share one object."""

    def __init__(self, log: tuple[Any, ...]) -> None:
        self.log = log
        self.has_context = any(type(entry) is tuple for entry in log)
        views: list[TensorView] = []
        repeats: dict[int, int] = {}  # a summary that the batch lacks, and the row it repeats from
        count = 0
        for entry in log:
            if type(entry) is TensorView:
                views.append(entry)
                count += len(entry.widths)
            elif type(entry) is int:
                views.pop()
                repeats[count - 1] = entry
        self.views = [view for view in views for _ in view.widths]  # one for each stored summary
        self.digester = Digester(
            [view.split.rows for view in self.views],
            [width for view in views for width in view.widths],
            [view.is_integer for view in self.views],
        )
        self.rows = int(self.digester.bounds[-1])
        at_row = {row: index for index, row in enumerate(self.digester.bounds.tolist())}
        stored = iter(range(count))
        # For each summary of the log, which stored one it is.
        self.sources = [at_row[repeats[n]] if n in repeats else next(stored) for n in range(count)]


_cached_log = lru_cache(maxsize=128)(CallLog)  # a piecewise graph has a log for each layer


class DistinctTensors:
    """Rows are numbered through the distinct tensors, in order of first appearance."""

    def __init__(self) -> None:
        self.call_logs: list[CallLog] = []
        self.numbers: list[int] = []  # which distinct tensor each summary of the logs is
        self.size = 0  # rows
        self._seen: dict[int, int] = {}
        self._counts: list[NDArray[np.int64]] = []
        self._hashes: list[NDArray[np.uint64]] = []
        self._rows: list[Rows] = []
        self._held: list[NDArray[np.bool_] | None] = []
        self._top: list[Rows] = []

    def absorb(self, chunks: list[Chunk], thinner: Thinner) -> None:
        log, rows, top = _collected(chunks)
        call_log = (_cached_log if len(rows) <= CACHED_ROWS else CallLog)(tuple(log))
        if call_log.rows != len(rows):
            raise RuntimeError("A pass's summaries do not fit its log.")
        seen, known = self._seen, len(self._seen)
        numbers = [seen.setdefault(d, len(seen)) for d in call_log.digester.digests(rows["hash"])]
        highest = np.maximum.accumulate(np.array([known - 1, *numbers]))
        is_new, counts = np.diff(highest) > 0, call_log.digester.counts
        rows = _compacted(rows, is_new, call_log.digester.bounds)
        held = None
        if thinner.may_thin(int(counts.max(initial=0))):
            held = thinner.worth_holding([call_log.views[i] for i in np.flatnonzero(is_new)], rows)
        self.call_logs.append(call_log)
        self.numbers += [numbers[source] for source in call_log.sources]
        self.size += len(rows)
        self._counts.append(counts[is_new])
        self._hashes.append(rows["hash"].copy())
        self._rows.append(rows if held is None else take(rows, np.flatnonzero(held)))
        self._held.append(held)
        self._top.append(top)

    def close(self) -> None:
        self.starts = np.concatenate([[0], *self._counts]).cumsum()
        self.hashes = np.concatenate(self._hashes)
        self.top = _joined(self._top, TOP)
        self.rows = _joined(self._rows, ROW)
        self.held = None  # which rows `rows` holds, if not all
        if any(held is not None for held in self._held):
            pairs = zip(self._held, self._hashes, strict=True)
            masks = [np.ones(len(hashes), bool) if held is None else held for held, hashes in pairs]
            self.held = np.concatenate(masks)
        self._rows, self._hashes, self._held = [], [], []

    def hashes_of(self, number: int) -> NDArray[np.uint64]:
        return self.hashes[self.starts[number] : self.starts[number + 1]]


def take(rows: Rows, indices: NDArray[np.int64]) -> Rows:
    """As plain bytes, which NumPy moves many times faster than fields."""
    return rows.view(f"V{rows.itemsize}").take(indices).view(rows.dtype)


def _collected(chunks: list[Chunk]) -> tuple[Sequence[Any], Rows, Rows]:
    """One log and its summaries. Small chunks, such as dumps, cost far less together."""
    if len(chunks) == 1:
        return chunks[0].log, *chunks[0].summaries.collect()
    parts = [chunk.summaries.collect() for chunk in chunks]
    log, first_row = [], 0
    for chunk, (rows, _) in zip(chunks, parts, strict=True):
        log += [entry + first_row if type(entry) is int else entry for entry in chunk.log]
        first_row += len(rows)
    return log, _joined([rows for rows, _ in parts], ROW), _joined([top for _, top in parts], TOP)


def _compacted(rows: Rows, wanted: NDArray[np.bool_], bounds: NDArray[np.int64]) -> Rows:
    """The rows of the wanted tensors. Many rows are moved in place, since new memory is slow."""
    if len(rows) < _MANY_ROWS:
        return take(rows, np.flatnonzero(np.repeat(wanted, np.diff(bounds))))
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False))
    octets, end = rows.view(np.uint8).data, 0
    for start, stop in (bounds[edges] * ROW.itemsize).reshape(-1, 2).tolist():
        if start != end:
            octets[end : end + stop - start] = octets[start:stop]
        end += stop - start
    return rows[: end // ROW.itemsize]


def _joined(parts: list[Rows], dtype: np.dtype[Any]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return np.frombuffer(bytearray().join(part.view(np.uint8).data for part in parts), dtype)


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
