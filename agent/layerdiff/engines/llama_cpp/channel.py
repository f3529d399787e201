"""The memory that one llama.cpp process shares with us. csrc/tap.h has the same layouts."""

import mmap
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

Kind = IntEnum(
    "Kind",
    "REFUSED MODEL ADAPTER ADAPTERS FREED BATCH PLAN ROWS REMOVED COPIED KEPT MOVED SAVED RESTORED "
    "LOADED",
    start=0,
)
CallKind = IntEnum("CallKind", "LOOKUP NORM MATRIX EXPERTS RESULT ATTENTION", start=0)

STEPS_AHEAD, MOST_TAPS = 1024, 8192
SUMMARY, SKIP, WHOLE = range(3)  # what is wanted of a tap
NEEDS_OUTPUT, SAME_TOKEN = 1, 2  # the flags of an entry

_WORDS = "head steps lost_passes lost_events tail samples answered keeps_whole planned"
SHARED = np.dtype(
    [(name, "u8") for name in _WORDS.split()]
    + [("unwanted", "u8", STEPS_AHEAD), ("unsampled", "u8", 4096), ("wants", "u1", MOST_TAPS)]
)
ENTRY = np.dtype([(name, "i4") for name in ("id", "position", "sequence", "flags", "slot")])
CALL = np.dtype(
    [("name", "S64"), ("type", "S16"), ("input_op", "S20")]
    + [(name, "i4") for name in ("kind", "input", "output", "ids", "scores")]
)
SHAPE = np.dtype([(name, "i4") for name in ("rows", "width", "dtype", "is_whole")])
# By the kernel's codes.
DTYPES = {0: "float32", 1: "bfloat16", 2: "float16", 13: "int32"}

_HEADER = struct.Struct("=10q")
_RING_START = 1 << 16
_FREED_AT_ONCE = 1 << 22


class Event(NamedTuple):
    kind: int
    owner: int  # the address of a context's cache, a model or an adapter
    values: list[int]
    time: float
    lost_before: int  # how many events had been dropped when this one was written
    data: bytes


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._size = len(self._memory) - _RING_START
        self.shared = np.frombuffer(self._memory, SHARED, 1)[0]
        self._tail = self._freed = 0

    def events(self) -> Iterator[Event]:
        """Those that have been written so far."""
        head = int(self.shared["head"])
        while self._tail < head:
            size, kind, owner, *values, time, lost = _HEADER.unpack(self._read(0, _HEADER.size))
            data = self._read(_HEADER.size, size - _HEADER.size)
            self._advance(size)
            yield Event(kind, owner, values, time / 1e9, lost, data)

    def _read(self, offset: int, size: int) -> bytes:
        start = _RING_START + (self._tail + offset) % self._size
        data = self._memory[start : start + size]
        return data + self._memory[_RING_START : _RING_START + size - len(data)]

    def _advance(self, size: int) -> None:
        """Give pages back before the writer may reuse them, so that an empty ring costs nothing."""
        self._tail += size
        if self._tail - self._freed >= min(_FREED_AT_ONCE, self._size // 16):
            self._free(self._freed, self._tail)
            self.shared["tail"] = self._freed = self._tail

    def _free(self, start: int, stop: int) -> None:
        while start < stop:
            at = start % self._size
            end = min(at + stop - start, self._size)
            first, last = -(-at // mmap.PAGESIZE) * mmap.PAGESIZE, end - end % mmap.PAGESIZE
            if first < last:
                self._memory.madvise(mmap.MADV_REMOVE, _RING_START + first, last - first)
            start += end - at
