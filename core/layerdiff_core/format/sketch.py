"""The algebra of row sketches: joining them, and the size of a difference."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.rows import BANDS, BUCKETS, band_edges


def moved(buckets: NDArray[Any], offset: int) -> NDArray[Any]:
    """The buckets of the same values, starting `offset` columns further right."""
    return np.roll(buckets, offset % BUCKETS, axis=-1) if offset % BUCKETS else buckets


def squared_norm(
    buckets: NDArray[Any], width: int, bands: NDArray[Any] | None = None
) -> NDArray[np.float64]:
    """Estimate ‖d‖² from the sums of d. It is exact for rows no wider than BUCKETS.

    A constant offset piles up in every bucket, so the mean of each band (or of the row) is
    counted exactly and taken out. The rest is scaled to be unbiased for independent errors.
    """
    if width <= BUCKETS:
        return _sum_of_squares(buckets)
    sums = np.einsum("...i->...", buckets)[..., None] if bands is None else bands
    shares, sizes, scale = geometry(width, sums.shape[-1])
    shares = shares.astype(buckets.dtype)
    rest = buckets - (sums * shares[0] if bands is None else sums @ shares)
    return _sum_of_squares(sums / np.sqrt(sizes, dtype=sums.dtype)) + scale * _sum_of_squares(rest)


def _sum_of_squares(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.einsum("...i,...i->...", values, values, dtype=np.float64))


@lru_cache(maxsize=1024)
def geometry(width: int, bands: int) -> tuple[NDArray[np.float64], NDArray[np.float32], float]:
    """Each band's share in each bucket, the bands' sizes, and the scale of the remainder."""
    edges = np.array(band_edges(width) if bands == BANDS else [0, width])
    before = (edges[:, None] - np.arange(BUCKETS) + BUCKETS - 1) // BUCKETS
    counts = np.diff(before, axis=0).astype(np.float64)
    sizes = counts.sum(axis=1)
    shares = counts / sizes[:, None]
    scale = (width - bands) / (width - (counts * shares).sum())
    return shares, sizes.astype(np.float32), float(scale)
