"""Recognises a weight that was rounded to few levels, whatever dtype holds it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLED_ROWS = 16
_GROUPS = (16, 32, 64, 128, 256)
_MOST_LEVELS = 256
_FEWER = 0.92  # distinct values than the same weights have with no grid


class Grid(NamedTuple):
    group: int  # adjacent columns that share a scale
    step: float  # the RMS distance between neighbouring levels, over a group's range
    levels: int  # the most that a sampled group uses

    @property
    def bits(self) -> int:
        return max((self.levels - 1).bit_length(), 1)

    def __str__(self) -> str:
        return f"{self.bits}-bit in groups of {self.group}"


def find_grid(rows: NDArray[np.float32]) -> Grid | None:
    """For a few of a matrix's rows. Values repeat within a group, and no more often beyond it."""
    width = rows.shape[1]
    rows = rows[np.isfinite(rows).all(axis=1) & (np.ptp(rows, axis=1) > 0)]
    if not len(rows) or width < _GROUPS[0]:
        return None
    # A checkpoint in bfloat16 repeats values too, and that is no quantization.
    # No numpy.random here: importing it on the model's thread could swallow the host's deadline.
    spread = np.arange(rows.size).reshape(rows.shape) * 0.618034 % 1
    shaken = rows * (0.9 + 0.2 * spread).astype(np.float32)
    plain = (shaken.view(np.uint32) >> 16 << 16).view(np.float32)
    found = []
    for group in [size for size in _GROUPS if size < width and not width % size] + [width]:
        gaps, unrounded = (np.diff(np.sort(x.reshape(-1, group)), axis=1) for x in (rows, plain))
        levels = (gaps > 0).sum(axis=1) + 1
        if levels.max() <= _MOST_LEVELS and (gaps > 0).sum() < _FEWER * (unrounded > 0).sum():
            found.append((levels.mean() / group, group, gaps[levels > 1], int(levels.max())))
    if not found:
        return None
    for _, group, gaps, most in reversed(found):
        if step := _even_step(gaps):
            return Grid(group, step, most)
    fewest = min(share for share, *_ in found)
    _, group, gaps, most = next(each for each in found if each[0] <= 1.12 * fewest)
    return Grid(group, _step(gaps), most)


def _even_step(gaps: NDArray[Any]) -> float | None:
    """Where most groups' levels are evenly spaced. Two groups with two scales are not."""
    units = np.where(gaps > 0, gaps, np.inf).min(axis=1, keepdims=True)
    steps = gaps / units
    spans = steps.sum(axis=1)
    is_even = (np.abs(steps - steps.round()).max(axis=1) < 0.1) & (spans <= _MOST_LEVELS)
    return float(np.sqrt(np.mean(spans[is_even] ** -2.0))) if is_even.mean() > 0.75 else None


def _step(gaps: NDArray[Any]) -> float:
    """Each value's nearer neighbouring level. In the tails, unused levels lie between them."""
    padded = np.pad(np.where(gaps > 0, gaps, np.inf), ((0, 0), (1, 1)), constant_values=np.inf)
    columns = np.arange(padded.shape[1])
    real = np.isfinite(padded)
    before = np.maximum.accumulate(np.where(real, columns, 0), axis=1)[:, :-1]
    after = np.minimum.accumulate(np.where(real, columns, columns[-1])[:, ::-1], axis=1)[:, -2::-1]
    nearer = np.minimum(*(np.take_along_axis(padded, at, axis=1) for at in (before, after)))
    shares = nearer / gaps.sum(axis=1, keepdims=True)
    is_even = np.median(shares / shares.min(axis=1, keepdims=True)) < 1.2
    return float(np.sqrt(np.mean((shares.min(axis=1) if is_even else shares) ** 2)))
