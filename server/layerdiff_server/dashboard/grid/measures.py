"""What a heatmap can show. Each measure ranks cells by a severity, where larger is worse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.health.headroom import E4M3_MAX, FLOAT16_MAX
from layerdiff_analysis.tile import CellState
from layerdiff_core.models.report import Precision
from layerdiff_core.numerics import formulas
from layerdiff_server.dashboard.grid.binning import Reader
from layerdiff_server.dashboard.grid.sheet import STATE, Part
from layerdiff_server.errors import InvalidError

Array = NDArray[Any]
RELATIVE = "relative"  # the unit of a relative error, which pages write as a percentage


def _states(part: Part) -> Array:
    return part.plane(STATE)


def _own_states(part: Part) -> Array:
    """Mark NaN and zeros only in the module that made them."""
    states, added = part.plane(STATE), part.plane("added")
    passed_on = np.where(states == CellState.NONFINITE, ~np.isinf(added), added < 0.5)
    own = np.where(np.isinf(added), CellState.NONFINITE, states)
    return np.where((states > CellState.DIFFERS) & passed_on, CellState.DIFFERS, own).astype(
        np.uint8
    )


def _added(part: Part) -> Array:
    """What a module adds to NaN that it was handed is not defined, and must not look clean."""
    added = part.plane("added")
    is_handed_nan = (part.plane(STATE) == CellState.NONFINITE) & ~np.isinf(added)
    return np.where(is_handed_nan, np.float32(np.nan), added)


@dataclass(frozen=True)
class Measure:
    label: str
    severity: Reader
    shown: Callable[[Array], Array] = np.asarray  # from the severity to the number that is read
    unit: str = ""
    precision: Precision = "exact"
    scale: Literal["log", "share"] = "log"
    ceiling: float = np.inf  # of a relative measure; beyond it all takes the last colour
    decades: int = 9  # the most that the colours span
    states: Reader = _states


@cache  # measures of one plane share a reader, and so a binned result
def _plane(name: str) -> Reader:
    return lambda part: part.plane(name)


def _chord(part: Part) -> Array:
    """The relative error that is left once both rows are scaled to one norm.

    It rises with the angle, and in float32 it is cheap enough to take of every cell. The angle
    itself is then taken of the few that are drawn.
    """
    error, ratio = part.plane("rel_l2"), part.plane("norm_ratio")
    with np.errstate(all="ignore"):
        squared = (np.square(error) - np.square(ratio - 1)) / ratio
    squared[(ratio == 0) | np.isinf(ratio)] = 2  # a zero row counts as orthogonal
    squared[part.plane(STATE) == CellState.NONFINITE] = np.nan
    return np.asarray(np.sqrt(np.clip(squared, 0, 4, out=squared), out=squared))


def _cosine_distance(chord: Array) -> Array:
    return 1 - formulas.cosine(chord, 1)


def _angle_deg(chord: Array) -> Array:
    return formulas.angle_deg(chord, 1)


def _size_unless_id(name: str) -> Reader:
    """Hide the size of a row that is one whole number, since it may be a token id."""

    def read(part: Part) -> Array:
        largest = part.plane("magnitude")
        is_id = (largest == np.rint(largest)) & np.isclose(part.plane("rms"), largest)
        return np.where(is_id & (largest > 0), np.float32(np.nan), part.plane(name))

    return read


def _run_measures(size: Callable[[str], Reader]) -> dict[str, Measure]:
    largest = size("magnitude")

    def headroom(label: str, limit: float) -> Measure:
        return Measure(label, lambda part: largest(part) / limit, np.reciprocal, "×")

    return {
        "magnitude": Measure("Largest magnitude", largest),
        "rms": Measure("RMS", size("rms")),
        "nonfinite": Measure("NaN and Inf", _plane("nonfinite"), scale="share"),
        "zeros": Measure("Zeros", _plane("zeros"), scale="share"),
        "float16": headroom("float16 headroom", FLOAT16_MAX),
        "float8": headroom("float8 headroom", E4M3_MAX),
    }


COMPARISON = {
    "rel_l2": Measure(
        "Relative L2 error", _plane("rel_l2"), unit=RELATIVE, precision="estimate", ceiling=10
    ),
    "snr_db": Measure("SNR", _plane("rel_l2"), formulas.snr_db, " dB", "estimate", ceiling=10),
    "cosine": Measure("1 − cosine", _chord, _cosine_distance, "", "estimate", ceiling=1),
    "angle_deg": Measure("Angle", _chord, _angle_deg, "°", "estimate", ceiling=1),
    "norm": Measure("Norm error", lambda part: np.abs(part.plane("norm_ratio") - 1), ceiling=10),
    "max_abs": Measure("Max absolute error", _plane("max_abs_lower"), precision="bound"),
}
# Most modules add next to nothing, and a scale that reached down to them would darken the rest.
_ADDED = Measure(
    "Relative L2 added",
    _added,
    unit=RELATIVE,
    precision="estimate",
    ceiling=10,
    decades=2,
    states=_own_states,
)
ADDED = {
    "rel_l2": _ADDED,
    "snr_db": replace(_ADDED, label="SNR of the added error", shown=formulas.snr_db, unit=" dB"),
}
RUN = _run_measures(_plane)
RUN_WITHOUT_PROMPTS = _run_measures(_size_unless_id)
GRADIENTS = {
    "norm": Measure("Gradient norm", _plane("norm")),
    "magnitude": Measure("Largest magnitude", _plane("magnitude")),
}
GRADIENT_DIFFERENCES = {
    "signs": Measure(
        "Opposite signs", _plane("signs"), lambda s: 100 * s, "%", "estimate", ceiling=1
    ),
    "norm_error": Measure("Norm error", _plane("norm_error"), ceiling=10),
}


def choose_measure(measures: dict[str, Measure], name: str) -> Measure:
    """By name, or the first one."""
    if name and name not in measures:
        raise InvalidError(
            f"This heatmap has no metric {name!r}. Choose one of: {', '.join(measures)}."
        )
    return measures[name or next(iter(measures))]
