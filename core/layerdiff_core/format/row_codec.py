"""Rows as a frame stores them. docs/format.md describes the records.

csrc/row_codec.c does the work where it was compiled. The NumPy here gives the same bytes.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.compiled import c_function
from layerdiff_core.errors import FrameError
from layerdiff_core.format.layout_codec import inflate
from layerdiff_core.records import Layout, Pass, TensorSpec
from layerdiff_core.rows import BANDS, BUCKETS, ROW, STATISTICS, Rows

Octets = NDArray[np.uint8]

# The most that packing moves a row's sums, as an estimate of error over the row's norm.
PACKING_ERROR = 2.0**-12

_SUMS = BUCKETS + BANDS
_PLAIN = np.dtype([("hash", "<u8"), ("sums", "<f4", _SUMS), ("norm", "<f4"), ("ends", "<f4", 2)])
# The last band is left out, since the bands add up to what the buckets do.
_PACKED = np.dtype(
    [("hash", "<u8"), ("norm", "<f4"), ("ends", "<u2", 2), ("sums", "<i2", _SUMS - 1)]
)
_COUNTS = np.dtype(("<u4", 6))
# Two other views of `ROW`.
_PARTS = np.dtype([*_PLAIN.descr, ("counts", _COUNTS)])
_HALVES = np.dtype([("record", np.void, _PLAIN.itemsize), ("counts", _COUNTS)])
_ZEROS = 3  # among the counts

# A row's form is one byte: its fineness in two bits, and above them its count of zeros.
_FINEST = 3
_MANY_COUNTS = 63  # in place of the zeros: all of the row's counts are in the table
_RECORD_BYTES = np.where(np.arange(256) & _FINEST, _PACKED.itemsize, _PLAIN.itemsize).astype("i4")

_MOST_STEPS = 32767
_BAND_STEPS = 4  # a band is larger than a bucket, and its error counts for less
_STEPS = np.repeat(np.array([1, _BAND_STEPS], "f4"), [BUCKETS, BANDS - 1])
_LAST_BAND_SLACK = 32
_EXPONENTS = 90  # of a packed row's norm, either way

# A tensor's policy. Float16 rounds finely, and scaled float8 has extremes of any precision.
_NEVER, _ANY_ROW, _FINE_ROWS, _LOOSE_EXTREMES = 0, 1, 2, 4
_POLICIES = {"float16": _FINE_ROWS} | dict.fromkeys(("bfloat16", "int8", "uint8", "bool"), _ANY_ROW)
_policies: WeakKeyDictionary[Layout, Octets] = WeakKeyDictionary()

_LIBRARY = Path(__file__).with_name("librow_codec.so")
pack_in_c, unpack_in_c = c_function(_LIBRARY, "pack_rows"), c_function(_LIBRARY, "unpack_rows")


def may_be_packed(spec: TensorSpec) -> bool:
    return _policy(spec) != _NEVER


def most_bytes(rows: int) -> int:
    """What `write_rows` may need. Deflate adds a little to a table that does not compress."""
    return rows * (ROW.itemsize + 2) + 64


def write_rows(passes: Sequence[Pass], out: Octets) -> tuple[int, int]:
    """Write the records, then the table of forms and counts. Return the size of each."""
    forms = np.empty(sum(len(item.rows) for item in passes), np.uint8)
    counts, size, first = [], 0, 0
    for item in passes:
        rows, starts = np.require(item.rows, ROW, ["C", "A"]), item.layout.row_starts
        if len(rows) != starts[-1] or (starts[1:] < starts[:-1]).any():
            raise FrameError("A pass's rows do not fit its layout.")
        own, policies = forms[first : first + len(rows)], _policies_of(item.layout)
        size += (pack_in_c or _pack)(rows, starts, policies, len(policies), out[size:], own)
        counts.append(rows.view(_PARTS)["counts"][own >= _MANY_COUNTS << 2])
        first += len(rows)
    deflate = zlib.compressobj(1, strategy=zlib.Z_RLE)
    table = b"".join(
        [*(deflate.compress(part.tobytes()) for part in (forms, *counts)), deflate.flush()]
    )
    out[size : size + len(table)] = np.frombuffer(table, np.uint8)
    return size, len(table)


class StoredRows:
    """The rows of one frame, left in its bytes until some are asked for."""

    def __init__(self, records: memoryview, forms: Octets, counts: NDArray[np.uint32]) -> None:
        self._records, self._forms, self._counts = np.frombuffer(records, np.uint8), forms, counts
        self._counted = np.flatnonzero(forms >= _MANY_COUNTS << 2)
        self._offsets = np.zeros(len(forms) + 1, np.int32)
        np.cumsum(_RECORD_BYTES.take(forms), out=self._offsets[1:])
        if self._offsets[-1] != len(records) or len(self._counted) != len(counts):
            raise FrameError("The frame's table of counts does not fit its rows.")

    @classmethod
    def read(cls, records: memoryview, table: memoryview, rows: int) -> "StoredRows":
        plain = inflate(table, rows * (1 + _COUNTS.itemsize), "table of counts")
        if len(plain) < rows or (len(plain) - rows) % _COUNTS.itemsize:
            raise FrameError("The frame's table of counts does not fit its rows.")
        forms = np.frombuffer(plain, np.uint8)
        return cls(records, forms[:rows], forms[rows:].view("<u4").reshape(-1, 6))

    @classmethod
    def read_version_1(cls, records: memoryview, table: memoryview, rows: int) -> "StoredRows":
        """Every record is plain, and the table has the counts of every row."""
        plain = inflate(table, rows * _COUNTS.itemsize, "table of counts")
        if len(plain) != rows * _COUNTS.itemsize:
            raise FrameError("The frame's table of counts does not fit its rows.")
        words = np.frombuffer(plain, "<u8").reshape(-1, 3)
        has_counts = (words[:, 0] | words[:, 1] | words[:, 2]) != 0
        forms = has_counts * np.uint8(_MANY_COUNTS << 2)
        return cls(records, forms, words[has_counts].view("<u4"))

    def take(self, numbers: NDArray[np.int64], out: Rows) -> Rows:
        """Fill `out`, which is of `ROW` or of `STATISTICS`, with the rows of these numbers."""
        numbers = np.require(numbers, np.int64, ["C", "A"])
        # C trusts its arguments. Without its sign, a negative number is a very large one.
        if len(numbers) and numbers.view(np.uint64).max() >= len(self._forms):
            raise IndexError("The frame has no such rows.")
        if out.shape != numbers.shape or out.dtype not in (ROW, STATISTICS):
            raise ValueError("The rows do not fit their place.")
        stored, unpack = (self._records, self._offsets, self._forms), unpack_in_c or _unpack
        if unpack(*stored, numbers, len(numbers), out, out.itemsize):
            at = np.flatnonzero(self._forms[numbers] >= _MANY_COUNTS << 2)
            words = out.view("<u4").reshape(len(out), -1)
            words[at, -6:] = self._counts[self._counted.searchsorted(numbers[at])]
        return out


def _policies_of(layout: Layout) -> Octets:
    if layout not in _policies:
        _policies[layout] = np.array([_policy(spec) for spec in layout.tensors], np.uint8)
    return _policies[layout]


def _policy(spec: TensorSpec) -> int:
    policy = _LOOSE_EXTREMES if spec.dtype.startswith("float8") else _POLICIES.get(spec.dtype)
    if not policy or spec.statistics_only:
        return _NEVER
    # A narrow row's buckets are its very values, which reports show as exact.
    return policy if all(segment.width > BUCKETS for segment in spec.segments) else _NEVER


@np.errstate(all="ignore")
def _pack(
    rows: Rows, starts: NDArray[np.int64], policies: Octets, _: int, out: Octets, forms: Octets
) -> int:
    parts, policy = rows.view(_PARTS), np.repeat(policies, np.diff(starts))
    at = np.flatnonzero(policy)
    packed, fineness = _packed(parts[at], policy[at])
    counts = parts["counts"]
    many = (counts != 0).sum(axis=1) > (counts[:, _ZEROS] != 0)
    forms[:] = np.where(many, _MANY_COUNTS, np.minimum(counts[:, _ZEROS], _MANY_COUNTS)) << 2
    forms[at] |= fineness
    sizes = _RECORD_BYTES[forms]
    offsets, plain = np.cumsum(sizes) - sizes, np.flatnonzero(forms & _FINEST == 0)
    _records(out, _PLAIN)[offsets[plain]] = rows.view(_HALVES)["record"][plain]
    _records(out, _PACKED)[offsets[at[fineness > 0]]] = packed.view(_void(_PACKED))[fineness > 0]
    return int(sizes.sum())


def _packed(parts: Rows, policy: Octets) -> tuple[Rows, Octets]:
    """Each row's packed record, and its fineness, which is 0 where the record does not hold it."""
    exponent = _exponents(parts["norm"])
    scale = np.ldexp(np.float32(1), 14 - exponent.clip(-_EXPONENTS, _EXPONENTS))[:, None]
    ends, scaled = parts["ends"] * scale, parts["sums"][:, :-1] * (scale / _STEPS)
    halves, peak = ends.astype("<f2"), np.abs(scaled).max(axis=1, initial=0)
    fineness = (peak[:, None] * np.array([1, 2, 4], "f4") <= _MOST_STEPS).sum(
        axis=1, dtype=np.uint8
    )
    finer = np.ldexp(np.float32(0.5), fineness)
    packed = np.zeros(len(parts), _PACKED)
    packed["hash"], packed["norm"], packed["ends"] = (
        parts["hash"],
        parts["norm"],
        halves.view("<u2"),
    )
    packed["sums"] = np.rint(scaled * finer[:, None])
    gap = parts["sums"][:, -1] * scale[:, 0] * finer - _last_band(packed["sums"])
    is_normal = (np.abs(ends) >= 2.0**-14) & (np.abs(ends) <= 2.0**15)
    is_held = (halves == ends) | (policy == _LOOSE_EXTREMES)[:, None]
    fits = (np.abs(exponent) <= _EXPONENTS) & (np.abs(gap) <= _LAST_BAND_SLACK)
    fits &= ((is_normal & is_held) | (parts["ends"] == 0)).all(axis=1)
    return packed, fineness * (fits & (fineness >= np.where(policy == _FINE_ROWS, 2, 1)))


@np.errstate(all="ignore")
def _unpack(
    records: Octets,
    offsets: NDArray[np.int32],
    forms: Octets,
    numbers: NDArray[np.int64],
    count: int,
    out: Rows,
    item_size: int,
) -> int:
    rows = out if item_size == ROW.itemsize else np.empty(count, ROW)
    parts, offsets, forms = rows.view(_PARTS), offsets[numbers], forms[numbers]
    at, plain = np.flatnonzero(forms & _FINEST), np.flatnonzero(forms & _FINEST == 0)
    rows.view(_HALVES)["record"][plain] = _records(records, _PLAIN)[offsets[plain]]
    packed = _records(records, _PACKED)[offsets[at]].view(_PACKED)
    unit = np.ldexp(np.float32(1), _exponents(packed["norm"]).clip(-_EXPONENTS, _EXPONENTS) - 14)
    step = np.ldexp(unit, 1 - (forms[at] & _FINEST).astype(np.int32))
    parts["hash"][at], parts["norm"][at] = packed["hash"], packed["norm"]
    parts["ends"][at] = packed["ends"].view("<f2") * unit[:, None]
    parts["sums"][at, :-1] = packed["sums"] * (step[:, None] * _STEPS)
    parts["sums"][at, -1] = _last_band(packed["sums"]) * step
    parts["counts"] = 0
    parts["counts"][:, _ZEROS] = forms >> 2
    if rows is not out:
        out[:] = rows[list(STATISTICS.names or ())]
    return int((forms >> 2 == _MANY_COUNTS).sum())


def _exponents(norms: NDArray[np.float32]) -> NDArray[np.int32]:
    return np.asarray(norms.view("<u4") >> 23, np.int32) - 127


def _last_band(steps: NDArray[np.int16]) -> NDArray[np.float32]:
    buckets, bands = steps[:, :BUCKETS].sum(axis=1), steps[:, BUCKETS:].sum(axis=1)
    return np.asarray(buckets - _BAND_STEPS * bands, np.float32)


def _records(octets: Octets, dtype: np.dtype[Any]) -> Rows:
    """The record that would start at each byte."""
    count = max(len(octets) - dtype.itemsize + 1, 0)
    return np.ndarray(count, _void(dtype), octets, strides=(1,))


def _void(dtype: np.dtype[Any]) -> np.dtype[np.void]:
    """NumPy moves plain bytes many times faster than fields."""
    return np.dtype((np.void, dtype.itemsize))
