"""Per-token results of a comparison, a few hundred tokens at a time."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.records import ContextValue
from layerdiff_core.rows import Rows

COLUMN = np.dtype(
    [
        ("name", "<u8"),
        ("id", "<i4"),  # -1 without token ids
        ("position", "<i4"),
        ("step", "<i8"),  # the candidate's
        ("time", "<f8"),  # of the candidate's pass, in Unix seconds; NaN if it has none
        ("rank", "<i4"),
        ("request", "<i4"),  # into `Tile.requests`
        ("context", "<i4"),  # into `Tile.contexts`
        ("decode", "?"),
        ("kl", "<f4"),  # of the output, a lower bound; NaN for a token with no logits
        ("js", "<f4"),
        ("topk", "<f4"),
        ("top1_agrees", "?"),
    ]
)

# Each is float32 [modules, tokens], NaN where not compared. SNR, cosine, angle and IPD follow
# from rel_l2 and norm_ratio through `layerdiff_core.numerics.formulas`.
METRICS = (
    "rel_l2",
    "added",  # the part of the relative error that the module's own code made
    "norm_ratio",
    "max_abs_lower",
    "baseline_norm",
    "baseline_min",
    "baseline_max",
    "candidate_min",
    "candidate_max",
)


class CellState(IntEnum):
    """In rising order of alarm, so that binning by maximum keeps the worst."""

    NOT_COMPARED = 0
    IDENTICAL = 1
    DIFFERS = 2
    ALL_ZERO = 3  # in the candidate only
    NONFINITE = 4  # NaN or Inf that the baseline does not share


@dataclass(eq=False)
class Tile:
    """Each module's main output for some tokens. Tiles may differ in their modules."""

    modules: list[str]  # in order of completion
    columns: Rows  # COLUMN; one for each copy of a token in the candidate, in recorded order
    requests: list[str]
    contexts: list[dict[str, ContextValue]]
    state: NDArray[np.uint8]  # CellState [modules, tokens]
    metrics: dict[str, NDArray[np.float32]]  # by the names in METRICS
