"""The distance at every node for one chunk of token pairs."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.blocks import (
    Block,
    Distances,
    Flags,
    Floats,
    measure_blocks,
    places_of,
    suspect_rank_slots,
)
from layerdiff_analysis.align.gather import ABSENT, Gathered
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.read.sites import TensorSite

NO_RANK = -1


@dataclass(eq=False)
class Measured:
    """Nodes that hold the same rows share a row set. Arrays are [row sets, token pairs]."""

    row_sets: dict[MatchedTensor, int]
    producers: list[MatchedTensor]  # the first node of each row set: the others only pass it on
    distances: Distances
    rel_l2: Floats  # NaN where not compared, infinite for a new NaN or Inf
    worst_part: Floats  # the same for the worst segment or replica, steadied for tiny rows
    rank: NDArray[np.int32]  # where the worst part is, if that is known
    replicas_differ: Flags  # [row sets]

    @cached_property
    def by_site(self) -> dict[TensorSite, MatchedTensor]:
        return {node.site: node for node in self.row_sets}


def measure(nodes: list[MatchedTensor], candidate: Gathered, baseline: Gathered) -> Measured:
    blocks: list[Block] = []
    row_sets: dict[MatchedTensor, int] = {}
    producers: list[MatchedTensor] = []
    known: dict[bytes, int] = {}
    for node in nodes:
        held = b"".join(
            places_of(side, term).tobytes()
            for block in node.match.blocks
            for side, terms in ((candidate, block.candidate), (baseline, block.baseline))
            for term in terms
        )
        row_sets[node] = known.setdefault(held, len(producers))
        if row_sets[node] == len(producers):
            producers.append(node)
            blocks += node.match.blocks

    parts = measure_blocks(blocks, candidate, baseline)
    worst = _relative(parts, steady_for=np.array([block.width for block in blocks]))
    rank = np.full((len(producers), worst.shape[1]), NO_RANK, np.int32)
    replicas_differ = np.zeros(len(producers), bool)
    starts = np.cumsum([0, *(len(node.match.blocks) for node in producers)])
    for row_set, node in enumerate(producers if len(candidate.ranks) > 1 else ()):
        errors = worst[starts[row_set] : starts[row_set + 1]]
        rank[row_set], replicas_differ[row_set] = _ranks_at_fault(node, errors, candidate, baseline)
    if len(candidate.ranks) == 1 and candidate.ranks.any():
        rank[:] = candidate.ranks[0]
    if len(blocks) > len(producers):
        parts, worst = _combined(parts, starts[:-1]), np.fmax.reduceat(worst, starts[:-1])
    return Measured(row_sets, producers, parts, _relative(parts), worst, rank, replicas_differ)


def least_size(width: NDArray[np.intp] | int) -> Floats:
    """The error of a row that is smaller than this share of the usual row is taken over that."""
    return np.asarray(np.sqrt(np.clip(4 / width, 0.01, 1)))


def _relative(distances: Distances, steady_for: NDArray[np.intp] | None = None) -> Floats:
    size = np.where(distances.baseline > 0, distances.baseline, distances.candidate)
    if steady_for is not None:
        # A row that happens to be near zero has a huge relative error. Narrow rows often do.
        counts = np.maximum(distances.compared.sum(axis=1), 1)
        ordered = np.sort(np.where(distances.compared, size, np.inf), axis=1)
        typical = np.nan_to_num(ordered[np.arange(len(size)), counts // 2], posinf=0)
        size = np.maximum(size, (typical * least_size(steady_for) ** 2)[:, None])
    errors = np.sqrt(distances.error / np.maximum(size, 1e-90))
    errors[distances.nonfinite] = np.inf
    errors[~distances.compared] = np.nan
    return np.asarray(errors)


def _combined(parts: Distances, starts: NDArray[np.intp]) -> Distances:
    """A part may lack a token: under sequence parallelism each rank holds some of them."""

    def combine(name: str) -> NDArray[Any]:
        values = getattr(parts, name)
        if name in ("identical", "exact", "all_zero"):
            every = np.logical_and.reduceat(values | ~parts.compared, starts)
            return np.asarray(every & np.logical_or.reduceat(parts.compared, starts))
        if values.dtype == bool:
            return np.asarray(np.logical_or.reduceat(values, starts))
        if "min" in name or "max" in name:
            extreme = np.fmin if "min" in name else np.fmax
            return np.nan_to_num(extreme.reduceat(np.where(parts.compared, values, np.nan), starts))
        return np.asarray(np.add.reduceat(values * parts.compared, starts))

    return Distances(*(combine(field.name) for field in fields(Distances)))


def _ranks_at_fault(
    node: MatchedTensor, errors: Floats, candidate: Gathered, baseline: Gathered
) -> tuple[NDArray[np.int32], bool]:
    """For each token, the rank that is clearly worst. And whether replicas differ in any bit."""
    blocks = node.match.blocks
    errors = np.nan_to_num(errors, posinf=1e30)
    token_pairs = np.arange(errors.shape[1])
    rank_slots = np.full(errors.shape, NO_RANK)
    for number, block in enumerate(blocks):
        own = {term.rank_slot for term in block.candidate}
        suspects = own.pop() if len(own) == 1 else suspect_rank_slots(block, candidate, baseline)
        rank_slots[number] = NO_RANK if suspects is None else suspects
    rank_slot = rank_slots[errors.argmax(axis=0), token_pairs]
    differ = False
    if node.match.placement == "replica":
        others = np.where(rank_slots == rank_slot, 0, errors).max(axis=0)
        rank_slot = np.where(errors.max(axis=0) > 1.5 * others, rank_slot, NO_RANK)
        copies: dict[int, list[NDArray[np.int32]]] = {}
        for term in (term for block in blocks for term in block.candidate):
            copies.setdefault(term.segment_id, []).append(places_of(candidate, term))
        hashes = candidate.pool["hash"]
        whole_baseline = len({term.rank_slot for block in blocks for term in block.baseline}) == 1
        differ = whole_baseline and any(
            ((hashes[first] != hashes[other]) & (first != ABSENT) & (other != ABSENT)).any()
            for first, *others in copies.values()
            for other in others
        )
    return np.where(rank_slot >= 0, candidate.ranks[rank_slot, token_pairs], NO_RANK).astype(
        np.int32
    ), differ
