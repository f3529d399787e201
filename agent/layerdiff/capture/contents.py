"""The distinct tensors of a pass, gathered as its chunks arrive, so that memory stays bounded."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.edges import Digester
from layerdiff.capture.forms import Form
from layerdiff.capture.tape import Chunk
from layerdiff.capture.thinning import Thinner
from layerdiff_core.rows import ROW, TOP, Rows

# Only decode steps repeat, and their logs are short in rows.
CACHED_ROWS = 100_000
_MANY_ROWS = 5000


class Script:
    """A log, and the summaries that it stands for. Equal logs share one script."""

    def __init__(self, log: tuple[Any, ...]) -> None:
        self.log = log
        self.has_context = any(type(entry) is tuple for entry in log)
        forms: list[Form] = []
        repeats: dict[int, int] = {}  # a summary that the batch lacks, and the row it repeats from
        count = 0
        for entry in log:
            if type(entry) is Form:
                forms.append(entry)
                count += len(entry.widths)
            elif type(entry) is int:
                forms.pop()
                repeats[count - 1] = entry
        self.forms = [form for form in forms for _ in form.widths]  # one for each stored summary
        self.digester = Digester(
            [form.cut.rows for form in self.forms],
            [width for form in forms for width in form.widths],
            [form.is_integer for form in self.forms],
        )
        self.rows = int(self.digester.bounds[-1])
        at_row = {row: index for index, row in enumerate(self.digester.bounds.tolist())}
        stored = iter(range(count))
        # For each summary of the log, which stored one it is.
        self.sources = [at_row[repeats[n]] if n in repeats else next(stored) for n in range(count)]


_cached_script = lru_cache(maxsize=32)(Script)


class Contents:
    """Rows are numbered through the distinct tensors, in order of first appearance."""

    def __init__(self) -> None:
        self.scripts: list[Script] = []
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
        script = (_cached_script if len(rows) <= CACHED_ROWS else Script)(tuple(log))
        if script.rows != len(rows):
            raise RuntimeError("A pass's summaries do not fit its log.")
        seen, known = self._seen, len(self._seen)
        numbers = [seen.setdefault(d, len(seen)) for d in script.digester.digests(rows["hash"])]
        highest = np.maximum.accumulate(np.array([known - 1, *numbers]))
        is_new, counts = np.diff(highest) > 0, script.digester.counts
        rows = _compacted(rows, is_new, script.digester.bounds)
        held = None
        if thinner.may_thin(int(counts.max(initial=0))):
            held = thinner.worth_holding([script.forms[i] for i in np.flatnonzero(is_new)], rows)
        self.scripts.append(script)
        self.numbers += [numbers[source] for source in script.sources]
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


def _collected(chunks: list[Chunk]) -> tuple[list[Any], Rows, Rows]:
    """One log and its summaries. Small chunks, such as dumps, cost far less together."""
    if len(chunks) == 1:
        return chunks[0].log, *chunks[0].batch.collect()
    parts = [chunk.batch.collect() for chunk in chunks]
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
