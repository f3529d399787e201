"""Summaries from ordinary torch operators, for any device.

Nothing here reads a value back or copies one in, and there is no matrix product for TF32 to round.
Results are int32 matrices whose rows have the bytes of `ROW` and `TOP`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from layerdiff_core.rows import (
    BANDS,
    BUCKETS,
    CANONICAL_NAN,
    FLOAT16_MASK,
    HIGH_WORD_FACTOR,
    MASK_MAGNITUDE,
    ROW,
    TOP_K,
    band_edges,
)

ROW_WORDS = ROW.itemsize // 4
_LOW_WORD = 0xFFFFFFFF
_SMALLEST_NORMAL = 2.0**-126
_INF = float("inf")


def summarize(matrix: Tensor, first_column: int = 0) -> Tensor:
    """Summarize each row. `first_column` places the hash keys of a piece of a longer row."""
    values, words, masked = _decode(matrix)
    ordinary = values.isfinite() & ~masked
    kept = torch.where(ordinary, values, 0)
    some = ordinary.any(1)
    low = torch.where(some, torch.where(ordinary, values, _INF).amin(1), 0)
    high = torch.where(some, torch.where(ordinary, values, -_INF).amax(1), 0)
    # Scaled, so that the squares of tiny values do not vanish.
    scale = torch.maximum(high, -low).clamp_min(_SMALLEST_NORMAL)
    norm = (kept / scale[:, None]).square().sum(1).sqrt() * scale

    keys = _column_keys(first_column, matrix.shape[1], matrix.device)
    hashes = (words * keys).sum(1, keepdim=True)
    sums = torch.cat([_buckets(kept), _bands(kept), torch.stack([norm, low, high], 1)], 1)
    tests = (values.isnan(), values == _INF, values == -_INF, values == 0, masked)
    counts = torch.stack([test.sum(1, dtype=torch.int32) for test in tests], 1)
    fields = [hashes.view(torch.int32), sums.float().view(torch.int32), pad(counts, (0, 1))]
    return torch.cat(fields, 1)


def summarize_logits(matrix: Tensor) -> Tensor:
    """The top entries and log-sum-exp of each row."""
    count = min(TOP_K, matrix.shape[1])
    if is_narrow_float(matrix.dtype):
        values = matrix.float().nan_to_num(-_INF, _INF, -_INF)
        ids = _ranks(values).topk(count, 1).indices
    else:
        values = matrix.double().nan_to_num(-_INF, _INF, -_INF)
        ids = values.sort(dim=1, descending=True, stable=True).indices[:, :count]
    unused = (0, TOP_K - count)
    best = pad(values.gather(1, ids), unused, value=-_INF)
    floats = torch.cat([best, values.logsumexp(1, keepdim=True)], 1).float()
    return torch.cat([pad(ids.int(), unused, value=-1), floats.view(torch.int32)], 1)


def is_narrow_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype is not torch.float64


def _decode(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each element as a float, as a word for the hash, and whether it is a mask value."""
    if not matrix.is_floating_point():
        wide = matrix.long()
        limit = int(MASK_MAGNITUDE)
        lowest = 0 if matrix.dtype == getattr(torch, "uint64", None) else 1 - limit
        return wide.float(), _fold(wide), (wide >= limit) | (wide < lowest)
    if matrix.dtype is torch.float64:
        values = matrix
        words = _fold(torch.where(values.isnan(), CANONICAL_NAN, values.view(torch.int64)))
    else:
        values = matrix.float()
        words = torch.where(values.isnan(), CANONICAL_NAN, values.view(torch.int32))
    if matrix.dtype is torch.float16:
        return values, words, values == FLOAT16_MASK
    return values, words, values.isfinite() & (values.abs() >= MASK_MAGNITUDE)


def _fold(wide: Tensor) -> Tensor:
    return (wide + (wide >> 32) * HIGH_WORD_FACTOR).int()


def _column_keys(first: int, count: int, device: torch.device) -> Tensor:
    """`rows.column_keys` as int64, made on the device because a copy to it would wait."""
    keys = (torch.arange(first + 1, first + count + 1, device=device) * 0x9E3779B1) & _LOW_WORD
    keys = ((keys ^ (keys >> 15)) * 0x85EBCA6B) & _LOW_WORD
    return ((keys ^ (keys >> 13)) | 1).int().long()


def _buckets(values: Tensor) -> Tensor:
    return pad(values, (0, -values.shape[1] % BUCKETS)).reshape(len(values), -1, BUCKETS).sum(1)


def _bands(values: Tensor) -> Tensor:
    count, width = values.shape
    if width % BANDS == 0:
        return values.reshape(count, BANDS, -1).sum(2)
    edges = band_edges(width)
    return torch.stack([values[:, edges[b] : edges[b + 1]].sum(1) for b in range(BANDS)], 1)


def _ranks(values: Tensor) -> Tensor:
    """Distinct integers in the order of the float32 values, with ties going to the lower id."""
    bits = values.view(torch.int32).long()
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ordered * (1 << 32) - torch.arange(values.shape[1], device=values.device)
