"""Medians that skip NaN and Inf."""

import numpy as np


def finite_median(values: np.ndarray[tuple[int, ...], np.dtype[np.floating]]) -> float | None:
    kept = np.sort(values[np.isfinite(values)])
    return float(kept[(len(kept) - 1) // 2] + kept[len(kept) // 2]) / 2 if len(kept) else None
