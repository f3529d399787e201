"""From severities to places on the colour scale."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerdiff_server.dashboard.grid.measures import Array, Measure

LEVELS = 255
LEAST_DECADES = 2  # or uniform rounding noise would be stretched into an alarming picture
MOST_DECADES = 9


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
    low = math.log10(float(np.percentile(positive, 2)))
    low = math.floor(min(max(low, high - MOST_DECADES), high))
    # A narrow range widens upwards, but a relative error of 1 is as bad as it looks.
    widened = low + LEAST_DECADES if measure.ceiling == np.inf else min(low + LEAST_DECADES, 0)
    high = max(math.ceil(high), widened)
    low = min(low, high - LEAST_DECADES)
    decades = np.arange(low, high + 1, math.ceil((high - low) / 5))
    with np.errstate(divide="ignore", invalid="ignore"):
        places = (np.log10(severity) - low) / (high - low)
    ticks = [
        Tick(float(decade - low) / (high - low), float(value))
        for decade, value in zip(decades, measure.shown(10.0**decades), strict=True)
    ]
    return _levels(places), ticks


def _levels(places: Array) -> NDArray[np.uint8]:
    return np.rint(np.clip(np.nan_to_num(places), 0, 1) * LEVELS).astype(np.uint8)
