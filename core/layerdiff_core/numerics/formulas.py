"""Metrics that follow from a relative error e = ‖c − r‖/‖r‖ and a norm ratio g = ‖c‖/‖r‖."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def snr_db(rel_l2: ArrayLike) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(-20 * np.log10(np.asarray(rel_l2, np.float64)))


def cosine(rel_l2: ArrayLike, norm_ratio: ArrayLike) -> Floats:
    return 1 - 2 * _half_angle_sine_squared(rel_l2, norm_ratio)


def angle_deg(rel_l2: ArrayLike, norm_ratio: ArrayLike) -> Floats:
    # arccos of the cosine would lose small angles.
    half_angle = np.arcsin(np.sqrt(_half_angle_sine_squared(rel_l2, norm_ratio)))
    return np.asarray(np.degrees(2 * half_angle))


def _half_angle_sine_squared(rel_l2: ArrayLike, norm_ratio: ArrayLike) -> Floats:
    """From the law of cosines: e² = (g − 1)² + 4g·sin²(θ/2). A zero row counts as orthogonal."""
    error, ratio = np.asarray(rel_l2, np.float64), np.asarray(norm_ratio, np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        squared = np.clip((error**2 - (ratio - 1) ** 2) / (4 * ratio), 0, 1)
    return np.where((ratio == 0) | np.isinf(ratio), 0.5, squared)
