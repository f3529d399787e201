"""Medians that skip NaN and Inf."""

import numpy as np
from numpy.typing import NDArray


def finite_median(values: np.ndarray[tuple[int, ...], np.dtype[np.floating]]) -> float | None:
    kept = np.sort(values[np.isfinite(values)])
    return float(kept[(len(kept) - 1) // 2] + kept[len(kept) // 2]) / 2 if len(kept) else None


def row_medians(matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    """The lower median of each row, or NaN where it has no finite value."""
    if not matrix.shape[1]:
        return np.full(len(matrix), np.nan, np.float32)
    finite = np.isfinite(matrix)
    ordered = np.sort(np.where(finite, matrix, np.nan), axis=1)
    return np.asarray(ordered[np.arange(len(matrix)), np.maximum(finite.sum(axis=1) - 1, 0) // 2])
