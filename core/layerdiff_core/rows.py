"""The summary of one row, and the reference implementation that every kernel must match."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BUCKETS = 31  # prime, so that no head size or tile size lines up with it
BANDS = 8
TOP_K = 32

# Finite values this large are masks, like finfo.min. Below it, a row's sum of squares fits float32.
MASK_MAGNITUDE = 2.0**50
FLOAT16_MASK = -65504.0

CANONICAL_NAN = 0x7FC00000
HIGH_WORD_FACTOR = 0x2545F491

# Sums and extremes cover ordinary values only: finite and not masked. With none, they are 0.
ROW = np.dtype(
    [
        ("hash", "<u8"),
        ("buckets", "<f4", (BUCKETS,)),  # column c adds to bucket c % BUCKETS
        ("bands", "<f4", (BANDS,)),  # column c adds to band c * BANDS // width
        ("norm", "<f4"),
        ("min", "<f4"),
        ("max", "<f4"),
        ("nan", "<u4"),
        ("posinf", "<u4"),
        ("neginf", "<u4"),
        ("zeros", "<u4"),
        ("masked", "<u4"),
        ("reserved", "<u4"),  # zero; keeps the next row's hash aligned
    ]
)

# A row without its hash and its sums, for readers that compare nothing. It is a fifth of the size.
STATISTICS = np.dtype(ROW.descr[3:])

# The largest entries of a row of logits, in falling order. Unused places have id -1 and value -inf.
TOP = np.dtype([("ids", "<i4", (TOP_K,)), ("values", "<f4", (TOP_K,)), ("logsumexp", "<f4")])

Rows = NDArray[np.void]


def column_keys(width: int) -> NDArray[np.int32]:
    """The odd multiplier of each column in the row hash."""
    keys = (np.arange(width, dtype=np.uint32) + np.uint32(1)) * np.uint32(0x9E3779B1)
    keys = (keys ^ (keys >> np.uint32(15))) * np.uint32(0x85EBCA6B)
    keys ^= keys >> np.uint32(13)
    return np.asarray(keys | np.uint32(1)).view(np.int32)


def summarize(matrix: NDArray[Any]) -> Rows:
    """Summarize each row of a 2-D array. Widen bfloat16 and float8 to float32 first."""
    count, width = matrix.shape
    rows = np.zeros(count, ROW)
    if not count or not width:
        return rows
    with np.errstate(invalid="ignore"):
        values = matrix.astype(np.float64)
        words = _hash_words(matrix).astype(np.int64)
    finite = np.isfinite(values)
    masked = finite & (np.abs(values) >= MASK_MAGNITUDE)
    if matrix.dtype == np.float16:
        masked |= values == FLOAT16_MASK
    ordinary = finite & ~masked
    kept = np.where(ordinary, values, 0.0)

    rows["hash"] = (words * column_keys(width)).sum(axis=1).view(np.uint64)
    padded = np.pad(kept, ((0, 0), (0, -width % BUCKETS)))
    rows["buckets"] = padded.reshape(count, -1, BUCKETS).sum(axis=1)
    edges = band_edges(width)
    for band in range(BANDS):
        rows["bands"][:, band] = kept[:, edges[band] : edges[band + 1]].sum(axis=1)
    rows["norm"] = np.sqrt(np.square(kept).sum(axis=1))
    some = ordinary.any(axis=1)
    rows["min"] = np.where(some, np.where(ordinary, values, np.inf).min(axis=1), 0.0)
    rows["max"] = np.where(some, np.where(ordinary, values, -np.inf).max(axis=1), 0.0)
    rows["nan"] = np.isnan(values).sum(axis=1)
    rows["posinf"] = np.isposinf(values).sum(axis=1)
    rows["neginf"] = np.isneginf(values).sum(axis=1)
    rows["zeros"] = (values == 0).sum(axis=1)
    rows["masked"] = masked.sum(axis=1)
    return rows


def summarize_logits(matrix: NDArray[Any]) -> Rows:
    """The top entries and log-sum-exp of each row. NaN counts as -inf; ties go to the lower id."""
    values = np.where(np.isnan(matrix), -np.inf, matrix).astype(np.float64)
    top = np.zeros(len(values), TOP)
    top["ids"], top["values"] = -1, -np.inf
    ids = np.argsort(-values, axis=1, kind="stable")[:, :TOP_K]
    top["ids"][:, : ids.shape[1]] = ids
    top["values"][:, : ids.shape[1]] = np.take_along_axis(values, ids, axis=1)
    top["logsumexp"] = np.logaddexp.reduce(values, axis=1)
    return top


def band_edges(width: int) -> list[int]:
    """The first column of each band, then the width."""
    return [-(-band * width // BANDS) for band in range(BANDS + 1)]


def _hash_words(matrix: NDArray[Any]) -> NDArray[np.int32]:
    """One word per element. Narrow floats hash as float32, so an exact widening keeps the hash."""
    if matrix.dtype.kind == "f" and matrix.dtype.itemsize <= 4:
        bits = matrix.astype(np.float32).view(np.int32)
        return np.where(np.isnan(matrix), np.int32(CANONICAL_NAN), bits)
    if matrix.dtype.kind == "f":
        wide = np.where(np.isnan(matrix), np.int64(CANONICAL_NAN), matrix.view(np.int64))
    else:
        wide = matrix.astype(np.int64)
    return (wide + (wide >> 32) * HIGH_WORD_FACTOR).astype(np.int32)
