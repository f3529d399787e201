"""The error of each row of a tensor. One bad token must not hide among many good ones.

The arithmetic is NumPy's, because any torch kernel may be the one at fault.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff.rerun.copies import as_array
from layerdiff_core.numerics.formulas import Floats
from layerdiff_core.rows import MASK_MAGNITUDE

_CHUNK_ELEMENTS = 1 << 20
_FLOAT16_MASK = 60_000.0  # finfo.min, with room for a bias that was added to it
_NARROW = 8  # a narrower row is often all near zero by chance
# Ordinary noise peaks at under five times its mean size, so a peak counts only if it stands out.
_PEAK_ALLOWANCE = 5


def as_rows(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(torch.atleast_1d(tensor.resolve_conj())).flatten(-2)
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)


def row_errors(observed: Tensor, exact: Tensor, coarsest: torch.dtype, cancels: bool) -> Floats:
    """Relative L2 error, or more if one element is far off. Inf for a mismatched NaN or Inf.

    For integers it is 1 in a row that differs at all. With `cancels`, a small row is judged against
    the median row.
    """
    observed, exact = as_rows(observed), as_rows(exact)
    if not observed.is_floating_point():
        return np.asarray(np.any(as_array(observed) != as_array(exact), axis=1), np.float64)
    mask = _FLOAT16_MASK if coarsest == torch.float16 else MASK_MAGNITUDE
    # Below the smallest normal number, rounding is absolute.
    floor = max(torch.finfo(observed.dtype).tiny, torch.finfo(coarsest).tiny)
    step = max(1, _CHUNK_ELEMENTS // observed.shape[1])
    chunks = zip(observed.split(step), exact.split(step), strict=True)
    with np.errstate(all="ignore"):
        return np.concatenate(
            [_chunk_errors(as_array(a), as_array(b), mask, floor, cancels) for a, b in chunks]
        )


def _chunk_errors(
    observed: Floats, exact: Floats, mask: float, floor: float, cancels: bool
) -> Floats:
    exact = np.asarray(exact, np.float64)
    broken: Any = False
    if not all(-mask < side.min() and side.max() < mask for side in (observed, exact)):
        masked = (observed <= -mask) & (exact <= -mask)
        special = masked | ~(np.isfinite(observed) & np.isfinite(exact))
        agree = masked | (observed == exact) | (np.isnan(observed) & np.isnan(exact))
        broken = (special & ~agree).any(axis=1)
        observed, exact = np.where(special, 0, observed), np.where(special, 0, exact)
    typical = np.maximum(_root_mean_square(exact), floor)
    if cancels or exact.shape[1] < _NARROW:
        typical = np.maximum(typical, np.median(typical))
    difference = np.abs(observed - exact)
    overall = _root_mean_square(difference) / typical
    peak = (difference / (np.abs(exact) + typical[:, None])).max(axis=1)
    errors = np.maximum(overall, peak / _PEAK_ALLOWANCE)
    return np.where(broken | np.isnan(errors), np.inf, errors)


def _root_mean_square(rows: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("rc,rc->r", rows, rows) / rows.shape[1]))
