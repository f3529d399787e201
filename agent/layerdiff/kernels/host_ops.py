"""`torch_ops` for the CPU, where looking at a value costs nothing and most rows are ordinary."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.kernels import torch_ops
from layerdiff_core.rows import BUCKETS, FLOAT16_MASK, MASK_MAGNITUDE, ROW, TOP, TOP_K, column_keys

_TINY_NORM = 2.0**-40  # below it, squares may have lost bits to underflow
_STRETCH = 384
_GROUPS = 8 * TOP_K
_keys = lru_cache(maxsize=64)(column_keys)


def summarize(matrix: Tensor) -> Tensor:
    count, width = matrix.shape
    if not torch_ops.is_narrow_float(matrix.dtype) or not BUCKETS < width <= 1 << 18:
        return torch_ops.summarize(matrix)
    values = matrix.float()
    words = values.numpy().view(np.int32)
    rows = np.zeros(count, ROW)
    rows["hash"] = hashes(values)
    rows["buckets"] = _buckets(values).numpy()
    rows["bands"] = torch_ops.bands(values).numpy()
    rows["norm"] = _norms(values).numpy()
    rows["min"], rows["max"] = values.amin(1).numpy(), values.amax(1).numpy()
    if len(with_zeros := np.flatnonzero((values.numpy() == 0).any(axis=1))):
        rows["zeros"][with_zeros] = np.count_nonzero(words[with_zeros] << 1 == 0, axis=1)

    lowest = FLOAT16_MASK if matrix.dtype is torch.float16 else -MASK_MAGNITUDE
    ordinary = (rows["min"] > lowest) & (rows["max"] < MASK_MAGNITUDE)
    ordinary &= (rows["norm"] >= _TINY_NORM) | (rows["zeros"] == width)
    result = torch.from_numpy(rows.view(np.int32).reshape(count, -1))
    if not ordinary.all():
        others = torch.from_numpy(~ordinary)
        source = values if matrix.element_size() == 1 else matrix  # torch 2.6 cannot index float8
        result[others] = torch_ops.summarize(source[others])
    return result


def hashes(matrix: Tensor) -> NDArray[np.uint64]:
    """Of narrow floats. They are those of `summarize` unless a row holds an unusual NaN."""
    words, keys = matrix.float().numpy().view(np.int32), _keys(matrix.shape[1])
    sums: NDArray[np.int64] = np.einsum("ij,j->i", words, keys.astype(np.int64))
    return sums.view(np.uint64)


def summarize_logits(matrix: Tensor) -> Tensor:
    count, width = matrix.shape
    if not torch_ops.is_narrow_float(matrix.dtype) or width < 4 * _GROUPS:
        return torch_ops.summarize_logits(matrix)
    values = matrix.float()
    logsumexp = values.logsumexp(1).numpy()
    # TOP_K groups reach the floor, so no value below it is among the top entries.
    peaks = values[:, : width - width % _GROUPS].reshape(count, -1, _GROUPS).amax(1).numpy()
    floor = np.partition(peaks, -TOP_K, axis=1)[:, -TOP_K, None]
    places = np.flatnonzero(values.numpy() >= floor)
    if np.isnan(logsumexp).any() or len(places) > count * 4 * _GROUPS:
        return torch_ops.summarize_logits(matrix)
    row, ids = np.divmod(places, width)
    found = values.numpy()[row, ids]
    starts = np.searchsorted(row, np.arange(count))
    best = np.lexsort((-found, row))[starts[:, None] + np.arange(TOP_K)]
    top = np.empty(count, TOP)
    top["ids"], top["values"], top["logsumexp"] = ids[best], found[best], logsumexp
    return torch.from_numpy(top.view(np.int32).reshape(count, -1))


def _norms(values: Tensor) -> Tensor:
    """torch adds a row's squares one after another, so a long row is taken in stretches."""
    width = values.shape[1]
    if width <= 2 * _STRETCH:
        norms: Tensor = torch.linalg.vector_norm(values, dim=1)
        return norms
    whole = width - width % _STRETCH
    stretches = (values[:, :whole].unflatten(1, (-1, _STRETCH)), values[:, None, whole:])
    norms = torch.cat([torch.linalg.vector_norm(part, dim=2) for part in stretches], 1)
    return norms.double().square().sum(1).sqrt()


def _buckets(values: Tensor) -> Tensor:
    # Windows of 32 columns fill whole vectors, which doubles the speed. The last sum is no bucket.
    windows = values.unfold(1, BUCKETS + 1, BUCKETS)
    buckets = windows.sum(1)[:, :BUCKETS]
    rest = values[:, windows.shape[1] * BUCKETS :]
    buckets[:, : rest.shape[1]] += rest
    return buckets
