"""What blame is decided on: each node's error beside what it was handed, for a bounded sample."""

from dataclasses import dataclass, field, fields
from enum import IntFlag

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.rows import BUCKETS, Rows

SAMPLE = np.dtype(
    [
        ("name", "<u8"),
        ("position", "<i4"),
        ("step", "<i8"),
        ("request", "<u8"),  # equal for the tokens of one sequence in one pass
        ("decode", "?"),
        ("causal", "?"),
        ("fair", "?"),  # sampled by name, not kept for looking suspicious
    ]
)

FAIR_COLUMNS = 1536
SUSPICIOUS_COLUMNS = 512
_SUSPICIOUS_GAIN = 6.0

Matrix = NDArray[np.float32]


class Mark(IntFlag):
    EXCUSED = 1  # a router chose otherwise for this token, so a large error is to be expected
    ALL_ZERO = 2
    SUM = 4  # `own` is the exact remainder of a sum
    INTEGERS_DIFFER = 8  # the module was handed other integers, such as positions
    REPLICAS_DIFFER = 16
    SHARP = 32  # attention scores are so large that the floor was raised several times


@dataclass(eq=False)
class Evidence:
    """Matrices are [sites, columns], by site id, with NaN for no value."""

    columns: Rows  # SAMPLE
    error: Matrix  # relative; infinite for a new NaN or Inf
    own: Matrix  # the error to account for; NaN where the site only passes a tensor on
    inherited: Matrix  # the largest error among its sources
    floor: Matrix  # what rounding may add
    log_ratio: Matrix  # of the norms, candidate over baseline
    marks: NDArray[np.uint8]
    rank: NDArray[np.int32]
    choices: dict[int, Matrix] = field(default_factory=dict)  # by site: [columns, BUCKETS]

    @classmethod
    def blank(cls, sites: int, columns: Rows) -> "Evidence":
        shape = sites, len(columns)
        error, own, inherited, floor, ratio = (np.full(shape, np.nan, np.float32) for _ in range(5))
        marks, rank = np.zeros(shape, np.uint8), np.full(shape, -1, np.int32)
        return cls(columns, error, own, inherited, floor, ratio, marks, rank)

    def gains(self) -> Matrix:
        with np.errstate(invalid="ignore"):
            is_sum = (self.marks & int(Mark.SUM)) != 0
            gains = self.own / np.where(is_sum, self.floor, np.fmax(self.inherited, self.floor))
        gains[(self.marks & int(Mark.EXCUSED)) != 0] = np.nan
        return np.asarray(gains)


_MATRICES = [f.name for f in fields(Evidence) if f.name not in ("columns", "choices")]


def merged(parts: list[Evidence]) -> Evidence:
    """All the parts' columns if they are few, else a fair sample and the most suspicious ones."""
    if len(parts) == 1:
        return parts[0]
    columns = np.concatenate([part.columns for part in parts])
    keep = np.ones(len(columns), bool)
    if len(columns) > FAIR_COLUMNS + SUSPICIOUS_COLUMNS:
        fair = np.flatnonzero(columns["fair"])
        dropped = fair[np.argsort(columns["name"][fair], kind="stable")[FAIR_COLUMNS:]]
        columns["fair"][dropped] = False
        keep = columns["fair"] | _suspicious(parts, columns)

    result = Evidence.blank(max(len(part.error) for part in parts), columns[keep])
    start = filled = 0
    for part in parts:
        chosen = np.flatnonzero(keep[start : start + len(part.columns)])
        to = slice(filled, filled + len(chosen))
        for name in _MATRICES:
            getattr(result, name)[: len(part.error), to] = getattr(part, name).take(chosen, axis=1)
        for site, values in part.choices.items():
            blank = np.full((len(result.columns), BUCKETS), np.nan, np.float32)
            result.choices.setdefault(site, blank)[to] = values[chosen]
        start, filled = start + len(part.columns), to.stop
    return result


def _suspicious(parts: list[Evidence], columns: Rows) -> NDArray[np.bool_]:
    """Each site's worst column and its earliest bad one, then the columns that err the most."""
    gains = np.zeros((max(len(part.error) for part in parts), len(columns)), np.float32)
    start = 0
    for part in parts:
        np.fmax(part.gains(), 0, out=gains[: len(part.error), start : start + len(part.columns)])
        start += len(part.columns)
    score = np.minimum(gains.max(axis=0), 1e6).astype(np.float64)
    for row in gains[gains.max(axis=1) > _SUSPICIOUS_GAIN]:
        bad = np.flatnonzero(row > _SUSPICIOUS_GAIN)
        score[[row.argmax(), bad[columns["position"][bad].argmin()]]] += 1e7
    score[columns["fair"]] = -1
    chosen = np.zeros(len(columns), bool)
    chosen[np.argsort(-score, kind="stable")[:SUSPICIOUS_COLUMNS]] = True
    return chosen
