"""What blame is decided on: each node's error beside what it was handed."""

from dataclasses import dataclass, field
from enum import IntFlag

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.pairing import TokenPair
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import Rows

SAMPLE = np.dtype(
    [
        ("name", "<u8"),
        ("pair", "<i4"),  # its number in the `RowLog`
        ("position", "<i4"),
        ("step", "<i8"),
        ("request", "<u8"),  # equal for the tokens of one sequence in one pass
        ("decode", "?"),
        ("causal", "?"),
        ("after_gap", "?"),  # the token before it was not compared
        ("fair", "?"),  # sampled by name, not kept for looking suspicious
    ]
)

Matrix = NDArray[np.float32]


class Mark(IntFlag):
    EXCUSED = 1  # a router chose otherwise for this token, so a large error is to be expected
    ALL_ZERO = 2
    SUM = 4  # `own` is the exact remainder of a sum
    INTEGERS_DIFFER = 8  # the module was handed other integers, such as positions
    REPLICAS_DIFFER = 16
    SHARP = 32  # attention scores are so large that the floor was raised several times
    NO_TIE = 64  # a choice differs, and the baseline's own margin rules out a near tie


@dataclass(eq=False)
class Evidence:
    """Matrices are [sites, columns], by site id, with NaN for no value."""

    token_pairs: Rows  # SAMPLE
    error: Matrix  # relative; infinite for a new NaN or Inf
    own: Matrix  # the error to account for; NaN where the site only passes a tensor on
    inherited: Matrix  # the largest error among its sources, as healthy code would amplify it
    floor: Matrix  # what rounding may add
    size: Matrix  # the RMS of the baseline's row
    peak: Matrix  # its largest magnitude
    log_ratio: Matrix  # of the norms, candidate over baseline
    marks: NDArray[np.uint8]
    rank: NDArray[np.int32]
    choices: dict[int, Matrix] = field(default_factory=dict)  # by site: [columns, BUCKETS]

    @classmethod
    def blank(cls, sites: int, token_pairs: Rows) -> "Evidence":
        shape = sites, len(token_pairs)
        floats = (np.full(shape, np.nan, np.float32) for _ in range(7))
        marks, rank = np.zeros(shape, np.uint8), np.full(shape, -1, np.int32)
        return cls(token_pairs, *floats, marks, rank)  # type: ignore[arg-type,call-arg]

    def has(self, mark: Mark, at: int | slice = slice(None)) -> NDArray[np.bool_]:
        return np.asarray((self.marks[at] & int(mark)) != 0)

    def levels(self, one_bad_row: float, at: list[int]) -> Matrix:
        """The error that each site hands to tokens that have no row in it, or NaN.

        It is the upper quartile, or a share of the worst row's, since every token may attend to it.
        """
        ordered = np.sort(self.error[at], axis=1)
        counts, sites = (~np.isnan(ordered)).sum(axis=1), np.arange(len(ordered))
        worst = ordered[sites, np.maximum(counts - 1, 0)]
        return np.asarray(np.maximum(ordered[sites, counts * 3 // 4], worst / one_bad_row))

    def gains(self) -> Matrix:
        with np.errstate(invalid="ignore", over="ignore"):
            # np.hypot would take five times as long.
            predicted = np.sqrt(np.square(self.inherited) + np.square(self.floor))
            gains = self.own / np.where(self.has(Mark.SUM), self.floor, predicted)
        gains[self.has(Mark.EXCUSED)] = np.nan
        return np.asarray(gains)


def describe_tokens(token_pairs: list[TokenPair], tokens: Rows, compared: set[int]) -> Rows:
    sample = np.zeros(len(token_pairs), SAMPLE)
    sample["name"] = [token_pair.candidate[0].prefix_hash for token_pair in token_pairs]
    sample["position"], sample["fair"] = tokens["position"], True
    passes = [(c.candidate[0].ref.frame, c.candidate[0].ref.index) for c in token_pairs]
    sample["request"] = [
        hash(key) % (1 << 63) for key in zip(passes, tokens["sequence"].tolist(), strict=True)
    ]
    sample["step"] = [token_pair.candidate[0].ref.step for token_pair in token_pairs]
    sample["decode"] = (tokens["flags"] & int(TokenFlag.DECODE)) != 0
    sample["causal"] = (tokens["flags"] & int(TokenFlag.BIDIRECTIONAL | TokenFlag.ANONYMOUS)) == 0
    names = set(sample["name"].tolist())
    before = (tokens["previous"] ^ tokens["name"] ^ sample["name"]).tolist()  # under one condition
    missing = [name not in names and name not in compared for name in before]
    sample["after_gap"] = np.array(missing) & (tokens["previous"] != 0)
    return sample
