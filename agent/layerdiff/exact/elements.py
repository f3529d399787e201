"""Totals over the elements of a pair of tensors."""

import math
from typing import Any

import numpy as np

from layerdiff.exact.blocks import Flags, Floats, Operand, outside_tolerance

# finfo.min of float32, bfloat16 and float64. One of them would drown every other value in a norm.
_MASKS = (-3.4028234663852886e38, -3.3895313892515355e38, -1.7976931348623157e308)
_FLOAT16_MASK = -65504.0


class ElementTotals:
    def __init__(self, reference: Operand, candidate: Operand, rtol: float, atol: float) -> None:
        self._rtol, self._atol = rtol, atol
        formats = [side.finfo for side in (reference, candidate) if side.finfo is not None]
        self._coarser = max(formats, key=lambda info: float(info.eps), default=None)
        half = "float16" in (reference.dtype, candidate.dtype)
        self._masks = (*_MASKS, _FLOAT16_MASK) if half else _MASKS
        self._scale = _scale_for_squares(reference, candidate)
        self.max_abs = self.max_rel = self.max_ulp = self.sum_abs = 0.0
        self.outside = self.unequal = self.special_shared = self.special_mismatched = 0

    def add(self, reference: Floats, candidate: Floats) -> tuple[Floats, Floats, Flags]:
        """Returns both blocks ready to be squared, and the rows with a mismatched NaN or Inf."""
        shared, mismatched = self._specials(reference, candidate)
        outside = outside_tolerance(reference, candidate, self._rtol, self._atol)
        self.outside += int((outside & ~shared).sum())
        self.special_shared += int(shared.sum())
        self.special_mismatched += int(mismatched.sum())
        if (special := shared | mismatched).any():
            reference, candidate = np.where(special, 0, reference), np.where(special, 0, candidate)
        unequal = reference != candidate
        if unequal.any():
            self._add_differences(reference[unequal], candidate[unequal])
        return reference * self._scale, candidate * self._scale, np.any(mismatched, axis=1)

    def _specials(self, reference: Floats, candidate: Floats) -> tuple[Flags, Flags]:
        shared = (reference == candidate) & np.isinf(reference)
        shared |= np.isnan(reference) & np.isnan(candidate)
        shared |= np.isin(reference, self._masks) & np.isin(candidate, self._masks)
        return shared, ~(np.isfinite(reference) & np.isfinite(candidate)) & ~shared

    def _add_differences(self, reference: Floats, candidate: Floats) -> None:
        error = np.abs(candidate - reference)
        self.unequal += error.size
        self.sum_abs += float(error.sum())
        self.max_abs = max(self.max_abs, float(error.max()))
        self.max_rel = max(self.max_rel, float((error / np.abs(reference)).max()))
        self.max_ulp = max(self.max_ulp, _max_ulp(reference, candidate, self._coarser))


def _scale_for_squares(*sides: Operand) -> float:
    """A power of two that keeps squares of float64 values from overflowing or vanishing."""
    if all(side.finfo is None or side.finfo.bits < 64 for side in sides):
        return 1.0
    largest = 0.0
    for side in sides:
        for block in side.blocks():
            ordinary = np.isfinite(block) & ~np.isin(block, _MASKS)
            largest = max(largest, float(np.abs(block).max(initial=0, where=ordinary)))
    return math.ldexp(1, min(-math.frexp(largest)[1], 1000))


def _max_ulp(reference: Floats, candidate: Floats, finfo: Any) -> float:
    if finfo is None:
        return float(np.abs(candidate - reference).max())
    first, second = _ordinals(reference, finfo), _ordinals(candidate, finfo)
    same_sign = np.signbit(reference) == np.signbit(candidate)
    return float(np.where(same_sign, np.abs(first - second), first + second.astype(float)).max())


def _ordinals(values: Floats, finfo: Any) -> Any:
    """How many of the format's numbers lie between zero and each value."""
    size = np.abs(values)
    if finfo.bits >= 64:
        return size.view(np.int64)
    tiny, per_binade = float(finfo.tiny), 1 / float(finfo.eps)
    binade = np.frexp(np.maximum(size, tiny) / tiny)[1] - 1
    return np.rint((binade + np.ldexp(size / tiny, -binade)) * per_binade).astype(np.int64)
