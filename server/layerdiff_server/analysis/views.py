"""The ways to read one side's tensors as a whole row: replicas, shards, partial sums, fusions."""

from typing import NamedTuple

import numpy as np

from layerdiff_server.analysis.blocks import Block, Term
from layerdiff_server.analysis.gather import ABSENT, Gathered
from layerdiff_server.analysis.sites import Site


class Piece(NamedTuple):
    """A stretch of the row. Each of its copies, one for each replica, is a set of terms."""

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

    def lanes(self, site: Site) -> list[int]:
        lanes = [lane for lane, present in enumerate(self._present[site.first_atom]) if present]
        if len(set(self._stage)) == 1 or not lanes:
            return lanes
        # A call that spans stages has its inputs in the first and its outputs in the last.
        spanned = [
            self._stage[lane]
            for other in site.call.inputs + site.call.outputs
            for lane, present in enumerate(self._present[other.first_atom])
            if present
        ]
        stage = max(spanned) if site.is_output else min(spanned)
        return [lane for lane in lanes if self._stage[lane] == stage]

    def views(self, site: Site) -> list[View]:
        lanes = self.lanes(site)
        if not lanes:
            return []
        atoms = [(site.first_atom + n, s.width) for n, s in enumerate(site.spec.segments)]
        each = tuple(Piece(w, tuple((Term(lane, a, w),) for lane in lanes)) for a, w in atoms)
        if len(lanes) == 1:
            return [View("", each)]
        views = [View("replica", each)]
        if site.is_float and any(len(self._distinct(lanes, atom)) > 1 for atom, _ in atoms):
            summed = (Piece(w, (tuple(Term(lane, a, w) for lane in lanes),)) for a, w in atoms)
            views.append(View("partial", tuple(summed)))
        views.append(View("shard", tuple(_shards(lanes, atom, width) for atom, width in atoms)))
        # With fewer key-value heads than ranks, several ranks hold the same shard.
        fewer = tuple(_shards(self._distinct(lanes, atom), atom, width) for atom, width in atoms)
        if fewer != views[-1].pieces and sum(piece.width for piece in fewer) > site.width:
            views.append(View("shard", fewer))
        return views

    def _distinct(self, lanes: list[int], atom: int) -> list[int]:
        places = self.gathered.index[lanes, atom]
        hashes = self.gathered.pool["hash"][places[:, (places != ABSENT).all(axis=0)]]
        first = np.unique(hashes, axis=0, return_index=True)[1] if hashes.size else [0]
        return [lanes[index] for index in sorted(first)]


def _shards(lanes: list[int], atom: int, width: int) -> Piece:
    terms = tuple(Term(lane, atom, width, n * width) for n, lane in enumerate(lanes))
    return Piece(width * len(lanes), (terms,))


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
