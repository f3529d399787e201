"""The error of each row of a tensor. One bad token must not hide among many good ones."""

import math

import torch
from torch import Tensor

from layerdiff_core.rows import MASK_MAGNITUDE

_CHUNK_ELEMENTS = 1 << 20
_FLOAT16_MASK = 60_000.0  # finfo.min, with room for a bias that was added to it
_NARROW = 8
# Ordinary noise peaks at under five times its mean size, so a peak counts only if it stands out.
_PEAK_ALLOWANCE = 5


def as_rows(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(torch.atleast_1d(tensor.resolve_conj())).flatten(-2)
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)


def row_errors(observed: Tensor, exact: Tensor, coarsest: torch.dtype, cancels: bool) -> Tensor:
    """Relative L2 error, or more if one element is far off. Inf for a mismatched NaN or Inf.

    For integers it is 1 in a row that differs at all. With `cancels`, a small row is judged against
    the median row. The result is on the CPU.
    """
    if observed.device.type == "mps":  # no float64 there
        observed = observed.cpu()
    observed, exact = as_rows(observed), as_rows(exact.to(observed.device))
    if not observed.is_floating_point():
        return (observed != exact).any(1).double().cpu()
    width = observed.shape[1]
    mask = _FLOAT16_MASK if coarsest == torch.float16 else MASK_MAGNITUDE
    # Below the smallest normal number, rounding is absolute.
    floor = max(torch.finfo(observed.dtype).tiny, torch.finfo(coarsest).tiny)
    step = max(1, _CHUNK_ELEMENTS // width)
    chunks = zip(observed.split(step), exact.split(step), strict=True)
    errors = [_chunk_errors(a.double(), b.double(), mask, floor, cancels) for a, b in chunks]
    return torch.cat(errors).cpu()


def _chunk_errors(
    observed: Tensor, exact: Tensor, mask: float, floor: float, cancels: bool
) -> Tensor:
    broken = None
    if not (observed.abs().max() < mask and exact.abs().max() < mask):
        masked = (observed <= -mask) & (exact <= -mask)
        special = masked | ~(observed.isfinite() & exact.isfinite())
        agree = masked | (observed == exact) | (observed.isnan() & exact.isnan())
        broken = (special & ~agree).any(1)
        observed, exact = observed.masked_fill(special, 0), exact.masked_fill(special, 0)
    root_width = math.sqrt(exact.shape[1])
    typical = (exact.norm(dim=1) / root_width).clamp_min(floor)
    if cancels or exact.shape[1] < _NARROW:  # one or two values are often near zero by chance
        typical = typical.clamp_min(typical.median())
    difference = (observed - exact).abs_()
    overall = difference.norm(dim=1) / root_width / typical
    peak = difference.div_(exact.abs().add_(typical[:, None])).amax(1)
    errors = torch.maximum(overall, peak / _PEAK_ALLOWANCE).nan_to_num(math.inf, math.inf)
    return errors if broken is None else errors.masked_fill(broken, math.inf)
