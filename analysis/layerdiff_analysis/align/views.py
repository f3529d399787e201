"""The ways to read one side's tensors as a whole row: replicas, shards, partial sums, fusions."""

from typing import NamedTuple

import numpy as np

from layerdiff_analysis.align.blocks import Block, Term
from layerdiff_analysis.align.gather import ABSENT, Gathered
from layerdiff_analysis.read.sites import TensorSite


class Piece(NamedTuple):
    """A range of a row's channels. Each replica holds a copy, made of one or more terms."""

    width: int
    copies: tuple[tuple[Term, ...], ...]


class View(NamedTuple):
    placement: str  # "", "replica", "shard" or "partial"
    pieces: tuple[Piece, ...]

    @property
    def width(self) -> int:
        return sum(piece.width for piece in self.pieces)


class Side:
    """One side's gathered rows, asked about site by site."""

    def __init__(self, gathered: Gathered) -> None:
        self.gathered = gathered
        self._present = (gathered.index != ABSENT).any(axis=2).T.tolist()
        leaves = gathered.leaves
        # Pipeline stages run different modules. Ranks that share a stage run much the same ones.
        self._stage = [
            next(i for i, other in enumerate(leaves) if 5 * len(own & other) >= len(own | other))
            for own in leaves
        ]

    def rank_slots(self, site: TensorSite) -> list[int]:
        rank_slots = self._holders(site)
        if len(set(self._stage)) == 1 or not rank_slots:
            return rank_slots
        # A call that spans stages has its inputs in the first and its outputs in the last.
        sites = site.call.inputs + site.call.outputs
        spanned = [self._stage[rank_slot] for other in sites for rank_slot in self._holders(other)]
        stage = max(spanned) if site.is_output else min(spanned)
        return [rank_slot for rank_slot in rank_slots if self._stage[rank_slot] == stage]

    def views(self, site: TensorSite) -> list[View]:
        rank_slots = self.rank_slots(site)
        if not rank_slots:
            return []
        segment_ids = [
            (site.first_segment_id + n, s.width) for n, s in enumerate(site.spec.segments)
        ]
        each = tuple(
            Piece(w, tuple((Term(rank_slot, a, w),) for rank_slot in rank_slots))
            for a, w in segment_ids
        )
        if len(rank_slots) == 1:
            return [View("", each)]
        if recorded := self._as_recorded(site, rank_slots, segment_ids):
            return [recorded]
        views = [View("replica", each)]
        distinct = {at: self._distinct(rank_slots, at) for at, _ in segment_ids}
        if site.is_float and any(len(own) > 1 for own in distinct.values()):
            views.append(_summed(rank_slots, segment_ids))
        shards = tuple(_shards(rank_slots, at, width) for at, width in segment_ids)
        views.append(View("shard", shards))
        # With fewer key-value heads than ranks, several ranks hold the same shard.
        fewer = tuple(_shards(distinct[at], at, width) for at, width in segment_ids)
        if fewer != shards and sum(piece.width for piece in fewer) > site.width:
            views.append(View("shard", fewer))
        return views

    def _as_recorded(
        self, site: TensorSite, rank_slots: list[int], segment_ids: list[tuple[int, int]]
    ) -> View | None:
        """Where the agent knew each rank's part, no guess is needed."""
        offsets = self.gathered.offsets
        if site.spec.placement == "partial":
            return _summed(rank_slots, segment_ids)
        if site.spec.placement != "shard" or not all(
            (slot, at) in offsets for slot in rank_slots for at, _ in segment_ids
        ):
            return None
        pieces = []
        for at, width in segment_ids:
            holders = {offsets[slot, at]: slot for slot in reversed(rank_slots)}
            pieces.append(_shards([holders[offset] for offset in sorted(holders)], at, width))
        return View("shard", tuple(pieces))

    def _holders(self, site: TensorSite) -> list[int]:
        return [slot for slot, has in enumerate(self._present[site.first_segment_id]) if has]

    def _distinct(self, rank_slots: list[int], segment_id: int) -> list[int]:
        places = self.gathered.index[rank_slots, segment_id]
        hashes = self.gathered.pool["hash"][places[:, (places != ABSENT).all(axis=0)]]
        first = np.unique(hashes, axis=0, return_index=True)[1] if hashes.size else [0]
        return [rank_slots[index] for index in sorted(first)]


def _summed(rank_slots: list[int], segment_ids: list[tuple[int, int]]) -> View:
    pieces = (
        Piece(width, (tuple(Term(slot, at, width) for slot in rank_slots),))
        for at, width in segment_ids
    )
    return View("partial", tuple(pieces))


def _shards(rank_slots: list[int], segment_id: int, width: int) -> Piece:
    terms = tuple(
        Term(rank_slot, segment_id, width, n * width) for n, rank_slot in enumerate(rank_slots)
    )
    return Piece(width * len(rank_slots), (terms,))


def side_by_side(views: list[View]) -> View:
    return View(views[0].placement, tuple(piece for view in views for piece in view.pieces))


def added(first: View, second: View) -> View:
    a, b = _merged(first.pieces), _merged(second.pieces)
    count = max(len(a.copies), len(b.copies))
    copies = (a.copies[n % len(a.copies)] + b.copies[n % len(b.copies)] for n in range(count))
    return View(first.placement, (Piece(a.width, tuple(copies)),))


def blocks_between(candidate: View, baseline: View, statistics_only: bool) -> tuple[Block, ...]:
    """Cut two views of equal width wherever both can be cut."""
    blocks = []
    ours, theirs = list(candidate.pieces), list(baseline.pieces)
    while ours and theirs:
        left, right = [ours.pop(0)], [theirs.pop(0)]
        while gap := sum(p.width for p in left) - sum(p.width for p in right):
            (right if gap > 0 else left).append((theirs if gap > 0 else ours).pop(0))
        c, r = _merged(tuple(left)), _merged(tuple(right))
        for number, copy in enumerate(c.copies):
            other = r.copies[number if len(r.copies) == len(c.copies) else 0]
            blocks.append(Block(copy, other, c.width, statistics_only))
    return tuple(blocks)


def _merged(pieces: tuple[Piece, ...]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    copies = []
    for number in range(max(len(piece.copies) for piece in pieces)):
        terms: list[Term] = []
        start = 0
        for piece in pieces:
            copy = piece.copies[number % len(piece.copies)]
            terms += [term._replace(offset=term.offset + start) for term in copy]
            start += piece.width
        copies.append(tuple(terms))
    return Piece(sum(piece.width for piece in pieces), tuple(copies))
