"""The distance between the two runs' versions of a block: a range of a row's channels."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis import threads
from layerdiff_analysis.align.gather import ABSENT, Gathered, take_rows
from layerdiff_core.compiled import c_function
from layerdiff_core.format.sketch import geometry, moved, squared_norm
from layerdiff_core.rows import BANDS, BUCKETS, Rows

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

# Pairs measured at once: few enough that their rows stay in the processor's cache.
_BATCH = 8192
_BATCH_IN_C = 32_768

_LIBRARY = Path(__file__).with_name("libdistances.so")
measure_in_c, add_in_c = c_function(_LIBRARY, "measure_rows"), c_function(_LIBRARY, "add_buckets")


class Term(NamedTuple):
    """One rank's segment of a row, and the channel where it starts. Overlapping terms add up."""

    rank_slot: int
    segment_id: int
    width: int
    offset: int = 0


class Block(NamedTuple):
    candidate: tuple[Term, ...]
    baseline: tuple[Term, ...]
    width: int
    statistics_only: bool = False
    reordered: bool = False  # its columns are in another order, so the sketches do not apply

    @property
    def is_plain(self) -> bool:
        return len(self.candidate) == len(self.baseline) == 1


@dataclass(eq=False)
class Distances:
    """Each array is [blocks or sites, token pairs]."""

    compared: Flags
    candidate_only: Flags
    identical: Flags
    exact: Flags
    nonfinite: Flags  # NaN or Inf that the baseline does not share
    baseline_nonfinite: Flags  # and the reverse
    all_zero: Flags  # in the candidate only
    error: Floats  # ‖d‖²
    baseline: Floats  # ‖r‖²
    candidate: Floats  # ‖c‖²
    max_abs: Floats  # a lower bound unless exact
    baseline_min: Floats
    baseline_max: Floats
    candidate_min: Floats
    candidate_max: Floats


def measure_blocks(blocks: list[Block], candidate: Gathered, baseline: Gathered) -> Distances:
    token_pairs, kinds = candidate.index.shape[2], [field.type for field in fields(Distances)]
    flags = np.zeros((kinds.count(Flags), len(blocks), token_pairs), bool)
    floats = np.zeros((kinds.count(Floats), len(blocks), token_pairs))
    result = Distances(*flags, *floats)
    plain: dict[tuple[object, ...], list[int]] = {}
    for number, block in enumerate(blocks):
        if block.is_plain:
            plain.setdefault((block.width, block.statistics_only, block.reordered), []).append(
                number
            )
        else:
            _measure_joined(result, number, block, candidate, baseline)

    def measure(at: list[int]) -> None:
        block = blocks[at[0]]
        ours = np.stack([places_of(candidate, blocks[number].candidate[0]) for number in at])
        theirs = np.stack([places_of(baseline, blocks[number].baseline[0]) for number in at])
        has_sketches = not (block.statistics_only or block.reordered)
        if has_sketches and measure_in_c:
            rows = candidate.pool, ours, baseline.pool, theirs, np.array(at, np.int64)
            width = _geometry_for_c(block.width), block.width
            measure_in_c(*rows, len(at), token_pairs, *width, flags, floats, flags[0].size)
        else:
            _measure_plain(result, at, block, candidate.pool, ours, baseline.pool, theirs)
        if has_sketches and candidate.whole and baseline.whole:
            _use_whole_rows(result, at, ours, theirs, candidate, baseline)

    step = max(1, (_BATCH_IN_C if measure_in_c else _BATCH) // token_pairs)
    batches = [at[n : n + step] for at in plain.values() for n in range(0, len(at), step)]
    threads.run_all(partial(measure, at) for at in batches)
    return result


def places_of(side: Gathered, term: Term) -> NDArray[np.int32]:
    if term.rank_slot >= len(side.index):
        return np.zeros(side.index.shape[2], np.int32)
    places: NDArray[np.int32] = side.index[term.rank_slot, term.segment_id]
    return places


def joined_buckets(side: Gathered, terms: Sequence[Term]) -> Floats:
    return np.asarray(summed_buckets(side, [terms], [1.0] * len(terms))[0])


def summed_buckets(
    side: Gathered, sums: Sequence[Sequence[Term]], factors: Sequence[float]
) -> Floats:
    """[sums, token pairs, BUCKETS], of these multiples of terms. All sums have the same offsets."""
    places = np.array([[places_of(side, term) for term in nth] for nth in zip(*sums, strict=True)])
    total = np.zeros((*places.shape[1:], BUCKETS))
    if add_in_c:
        firsts = np.array([term.offset % BUCKETS for term in sums[0]], np.int64)
        add_in_c(
            side.pool, places, firsts, np.array(factors, float), len(places), places[0].size, total
        )
        return total
    for term, factor, own in zip(sums[0], factors, places, strict=True):
        total += factor * moved(side.pool["buckets"][own], term.offset).astype(np.float64)
    return total


@lru_cache(maxsize=1024)
def _geometry_for_c(width: int) -> NDArray[np.float32]:
    shares, sizes, scale = geometry(max(width, BUCKETS + 1), BANDS)
    return np.hstack([*np.pad(shares, ((0, 0), (0, 1))), sizes**-0.5, scale]).astype(np.float32)


def _measure_plain(
    result: Distances,
    at: list[int],
    block: Block,
    candidate: Rows,
    ours: NDArray[np.int32],
    baseline: Rows,
    theirs: NDArray[np.int32],
) -> None:
    c, r = take_rows(candidate, ours), take_rows(baseline, theirs)
    with np.errstate(all="ignore"):
        if block.statistics_only or block.reordered:
            error = (c["buckets"] - r["buckets"]).sum(axis=-1, dtype=np.float64) ** 2 / block.width
        else:
            error = squared_norm(c["buckets"] - r["buckets"], block.width, c["bands"] - r["bands"])
        _fill(result, at, c, r, error, ours != ABSENT, theirs != ABSENT)
    if not (block.statistics_only or block.reordered):
        result.identical[at] = result.compared[at] & (c["hash"] == r["hash"])
        result.exact[at] = result.identical[at] | (block.width <= BUCKETS)
        result.error[at] *= ~result.identical[at]
        if block.width <= BUCKETS:
            result.max_abs[at] = np.abs(c["buckets"].astype(np.float64) - r["buckets"]).max(axis=-1)
        result.max_abs[at] *= ~result.identical[at]


def _fill(
    result: Distances, at: list[int], c: Rows, r: Rows, error: Floats, ours: Flags, theirs: Flags
) -> None:
    c_norm, r_norm = c["norm"].astype(np.float64), r["norm"].astype(np.float64)
    extremes = np.maximum(
        np.abs(c["max"] - r["max"]), np.abs(c["min"] - r["min"]), dtype=np.float64
    )
    # The norms and extremes bound the distance from both sides, whatever the sketch says.
    lowest = np.maximum(np.abs(c_norm - r_norm), extremes) ** 2
    result.error[at] = np.nan_to_num(np.minimum(np.maximum(error, lowest), (c_norm + r_norm) ** 2))
    result.max_abs[at] = extremes
    result.candidate[at], result.baseline[at] = c_norm**2, r_norm**2
    result.candidate_min[at], result.candidate_max[at] = c["min"], c["max"]
    result.baseline_min[at], result.baseline_max[at] = r["min"], r["max"]
    c_bad, r_bad = c["nan"] + c["posinf"], r["nan"] + r["posinf"]
    # -inf and finfo.min are two spellings of a mask.
    c_masked, r_masked = c["neginf"] + c["masked"], r["neginf"] + r["masked"]
    both = ours & theirs
    nonfinite = both & ((c_bad > r_bad) | (c_masked > r_masked))
    result.nonfinite[at] = nonfinite
    result.baseline_nonfinite[at] = both & ~nonfinite & ((c_bad < r_bad) | (c_masked < r_masked))
    result.compared[at] = both & ~result.baseline_nonfinite[at]
    result.candidate_only[at] = ours & ~theirs
    result.all_zero[at] = both & ~nonfinite & (c_norm == 0) & (r_norm > 0)


def _measure_joined(
    result: Distances, number: int, block: Block, candidate: Gathered, baseline: Gathered
) -> None:
    (c, ours, c_summed), (r, theirs, r_summed) = (
        _joined(candidate, block.candidate, block.width),
        _joined(baseline, block.baseline, block.width),
    )
    with np.errstate(all="ignore"):
        # The norm of a sum is not known. The other side's, scaled as the sketches are, stands in.
        c_size, r_size = (np.sqrt(squared_norm(side["buckets"], block.width)) for side in (c, r))
        if r_summed:
            r["norm"] = r_size if c_summed else np.nan_to_num(c["norm"] * r_size / c_size)
            r["norm"] = np.where(r["norm"] > 0, r["norm"], r_size)
        if c_summed:
            c["norm"] = np.where(r_size > 0, r["norm"] * c_size / r_size, c_size)
        if c_summed or r_summed:
            c["min"] = c["max"] = r["min"] = r["max"] = 0
        error = squared_norm(c["buckets"] - r["buckets"], block.width) * (not block.reordered)
        _fill(result, [number], c[None], r[None], error[None], ours[None], theirs[None])


def _joined(side: Gathered, terms: tuple[Term, ...], width: int) -> tuple[Rows, Flags, bool]:
    places = np.stack([places_of(side, term) for term in terms])
    parts = take_rows(side.pool, places)
    row = parts[0].copy()
    row["buckets"] = joined_buckets(side, terms)
    row["norm"] = np.sqrt((parts["norm"].astype(np.float64) ** 2).sum(axis=0))
    row["min"], row["max"] = parts["min"].min(axis=0), parts["max"].max(axis=0)
    for count in ("nan", "posinf", "neginf", "masked"):
        row[count] = parts[count].sum(axis=0)
    return row, (places != ABSENT).all(axis=0), sum(term.width for term in terms) > width


def _use_whole_rows(
    result: Distances,
    at: list[int],
    ours: NDArray[np.int32],
    theirs: NDArray[np.int32],
    candidate: Gathered,
    baseline: Gathered,
) -> None:
    for line, token_pair in zip(*np.nonzero(result.compared[at] & ~result.exact[at]), strict=True):
        c = candidate.whole.get(int(ours[line, token_pair]))
        r = None if c is None else baseline.whole.get(int(theirs[line, token_pair]))
        if c is not None and r is not None:
            with np.errstate(all="ignore"):
                gap = np.abs(c.astype(np.float64) - r)
                gap = gap[gap < 2.0**49]  # masks and non-finite values are counted apart
            cell = at[line], token_pair
            result.error[cell], result.max_abs[cell] = gap @ gap, gap.max(initial=0)
            result.exact[cell] = True


def suspect_rank_slots(
    block: Block, candidate: Gathered, baseline: Gathered
) -> NDArray[np.intp] | None:
    """The rank whose shard's sum is furthest from the same bands of the baseline's whole row."""
    shards = len(block.candidate)
    even = all(term.width * shards == block.width for term in block.candidate)
    if shards == 1 or len(block.baseline) > 1 or BANDS % shards or not even:
        return None
    bands = baseline.pool["bands"][places_of(baseline, block.baseline[0])].astype(np.float64)
    expected = bands.reshape(len(bands), shards, -1).sum(axis=2)
    sums = [candidate.pool["bands"][places_of(candidate, t)].sum(axis=1) for t in block.candidate]
    rank_slots = np.array([term.rank_slot for term in block.candidate], np.intp)
    return np.asarray(rank_slots[np.abs(np.stack(sums, axis=1) - expected).argmax(axis=1)])
