"""What blame is decided on: each node's error beside what it was handed, for a bounded sample."""

from dataclasses import dataclass, field, fields
from enum import IntFlag

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.pairing import TokenPair
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import BUCKETS, Rows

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

FAIR_TOKENS = 1536
SUSPICIOUS_TOKENS = 512
_SUSPICIOUS_GAIN = 6.0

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

    def levels(self, one_bad_row: float) -> Matrix:
        """The error that each site hands to tokens that have no row in it, or NaN.

        It is the upper quartile, or a share of the worst row's, since every token may attend to it.
        """
        counts = (~np.isnan(self.error)).sum(axis=1)
        ordered, sites = np.sort(self.error, axis=1), np.arange(len(self.error))
        worst = ordered[sites, np.maximum(counts - 1, 0)]
        return np.asarray(np.maximum(ordered[sites, counts * 3 // 4], worst / one_bad_row))

    def gains(self) -> Matrix:
        with np.errstate(invalid="ignore"):
            predicted = np.hypot(self.inherited, self.floor)
            gains = self.own / np.where(self.has(Mark.SUM), self.floor, predicted)
        gains[self.has(Mark.EXCUSED)] = np.nan
        return np.asarray(gains)


_MATRICES = [f.name for f in fields(Evidence) if f.name not in ("token_pairs", "choices")]


class EvidenceSample:
    """The evidence of all chunks so far, thinned whenever it grows past its bound."""

    def __init__(self) -> None:
        self._parts: list[Evidence] = []

    def add(self, part: Evidence) -> None:
        self._parts.append(part)
        if sum(len(part.token_pairs) for part in self._parts) > 3 * FAIR_TOKENS:
            self._parts = [_merged(self._parts)]

    def merged(self, sites: int) -> Evidence:
        if not self._parts:
            return Evidence.blank(sites, np.zeros(0, SAMPLE))
        self._parts = [_merged(self._parts)]
        return self._parts[0]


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


def _merged(parts: list[Evidence]) -> Evidence:
    """All the parts' columns if they are few, else a fair sample and the most suspicious ones."""
    if len(parts) == 1:
        return parts[0]
    token_pairs = np.concatenate([part.token_pairs for part in parts])
    keep = np.ones(len(token_pairs), bool)
    if len(token_pairs) > FAIR_TOKENS + SUSPICIOUS_TOKENS:
        fair = np.flatnonzero(token_pairs["fair"])
        dropped = fair[np.argsort(token_pairs["name"][fair], kind="stable")[FAIR_TOKENS:]]
        token_pairs["fair"][dropped] = False
        keep = token_pairs["fair"] | _suspicious(parts, token_pairs)

    result = Evidence.blank(max(len(part.error) for part in parts), token_pairs[keep])
    start = filled = 0
    for part in parts:
        chosen = np.flatnonzero(keep[start : start + len(part.token_pairs)])
        to = slice(filled, filled + len(chosen))
        for name in _MATRICES:
            getattr(result, name)[: len(part.error), to] = getattr(part, name).take(chosen, axis=1)
        for site, values in part.choices.items():
            blank = np.full((len(result.token_pairs), BUCKETS), np.nan, np.float32)
            result.choices.setdefault(site, blank)[to] = values[chosen]
        start, filled = start + len(part.token_pairs), to.stop
    return result


def _suspicious(parts: list[Evidence], token_pairs: Rows) -> NDArray[np.bool_]:
    """Each site's worst column and its earliest bad one, then the columns that err the most."""
    gains = np.zeros((max(len(part.error) for part in parts), len(token_pairs)), np.float32)
    start = 0
    for part in parts:
        np.fmax(
            part.gains(), 0, out=gains[: len(part.error), start : start + len(part.token_pairs)]
        )
        start += len(part.token_pairs)
    score = np.minimum(gains.max(axis=0), 1e6).astype(np.float64)
    for row in gains[gains.max(axis=1) > _SUSPICIOUS_GAIN]:
        bad = np.flatnonzero(row > _SUSPICIOUS_GAIN)
        score[[row.argmax(), bad[token_pairs["position"][bad].argmin()]]] += 1e7
    score[token_pairs["fair"]] = -1
    chosen = np.zeros(len(token_pairs), bool)
    chosen[np.argsort(-score, kind="stable")[:SUSPICIOUS_TOKENS]] = True
    return chosen
