"""From severities to places on the colour scale."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerdiff_server.dashboard.grid.measures import Array, Measure

LEVELS = 255
RELATIVE_DECADES = 2  # the narrowest scale of a relative error


@dataclass
class Tick:
    at: float  # 0 to 1 along the scale
    value: float


def shade(severity: Array, measure: Measure) -> tuple[NDArray[np.uint8], list[Tick]]:
    """Each cell's level from 0 to LEVELS, and the ticks of the legend."""
    if measure.scale == "share":
        return _levels(severity), [Tick(at, at) for at in (0, 0.25, 0.5, 0.75, 1)]
    positive = severity[np.isfinite(severity) & (severity > 0)]
    if not len(positive):
        return _levels(np.isposinf(severity).astype(float)), []
    high = math.log10(min(float(positive.max()), measure.ceiling))
    low = min(max(math.log10(float(np.percentile(positive, 4))), high - measure.decades), high)
    if measure.ceiling < np.inf:
        # Uniform rounding noise stays pale, but a relative error of 1 is as bad as it looks.
        high = max(high, min(low + RELATIVE_DECADES, 0))
        low = min(low, high - RELATIVE_DECADES)
    low = min(low, high - 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        places = (np.log10(severity) - low) / (high - low)
    return _levels(places), _ticks(low, high, measure)


def _ticks(low: float, high: float, measure: Measure) -> list[Tick]:
    decades = np.arange(math.floor(low), math.floor(high) + 1, math.ceil((high - low) / 5))
    marks = np.outer(10.0**decades, [1, 3] if high - low < 2.5 else [1]).ravel()
    places = (np.log10(marks) - low) / (high - low)
    return [
        Tick(float(place), float(value))
        for place, value in zip(places, measure.shown(marks), strict=True)
        if 0 <= round(place, 6) <= 1
    ]


def _levels(places: Array) -> NDArray[np.uint8]:
    return np.asarray(np.rint(np.clip(np.nan_to_num(places), 0, 1) * LEVELS), np.uint8)
