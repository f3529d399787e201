"""Glue code that only adds tensors, such as a residual connection.

Sketches are linear. Where the baseline shows that a tensor is a sum of earlier ones, the error
that it inherits is known exactly, and whatever remains was made on the spot.
"""

from collections.abc import Iterator
from functools import cache
from itertools import combinations

import numpy as np

from layerdiff_analysis.align.blocks import Floats, joined_buckets, summed_buckets
from layerdiff_analysis.align.gather import Gathered
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.measure.errors import Measured
from layerdiff_analysis.read.sites import TensorSite
from layerdiff_analysis.rounding import row_roundoff
from layerdiff_core.format.row_codec import PACKING_ERROR, may_be_packed
from layerdiff_core.format.sketch import squared_norm

_CONSIDERED = 7
_MOST_TERMS = 3
_LEAST_WIDTH = 16  # fewer numbers fit some sum by chance
_FIT_COLUMNS = 32
_COEFFICIENT_SLACK = 0.02
_CELLS_AT_ONCE = 2048  # few enough that their buckets stay in the processor's cache

_Parts = list[
    tuple[MatchedTensor, float]
]  # a sum, then its terms negated, so that they add to zero


class Sums:
    def __init__(self) -> None:
        self._terms: dict[TensorSite, dict[TensorSite, float]] = {}

    def terms_of(self, site: TensorSite) -> dict[TensorSite, float]:
        return self._terms.get(site, {})

    def remainders(
        self, measured: Measured, candidate: Gathered, baseline: Gathered
    ) -> Iterator[tuple[list[MatchedTensor], Floats, Floats]]:
        """Sums, their own relative errors, and what rounding allows. NaN where a row is no sum."""
        alike: dict[object, list[_Parts]] = {}
        for node in measured.producers:
            if parts := self._parts(node, measured, baseline):
                blocks = [(n.match.blocks[0], k) for n, k in parts]
                shape = (
                    (b.width, k, *(tuple(t.offset for t in s) for s in (b.candidate, b.baseline)))
                    for b, k in blocks
                )
                alike.setdefault(tuple(shape), []).append(parts)
        step = max(_CELLS_AT_ONCE // measured.rel_l2.shape[1], 1)
        for sums in (
            each[n : n + step] for each in alike.values() for n in range(0, len(each), step)
        ):
            yield [parts[0][0] for parts in sums], *_remainders(sums, measured, candidate, baseline)

    def _parts(self, node: MatchedTensor, measured: Measured, baseline: Gathered) -> _Parts:
        if node.from_leaf or len(node.match.blocks) > 1 or node.site.width < _LEAST_WIDTH:
            return []
        if node.is_choice or not self._terms.get(node.site, True):
            return []
        width = node.match.blocks[0].width
        alike = [n for n in node.sources if [b.width for b in n.match.blocks] == [width]]
        if node.site not in self._terms:
            sources = list({measured.row_sets[n]: n for n in alike if n.site.is_float}.values())
            self._fit(node, sources[-_CONSIDERED:], measured, baseline)
        terms = [(n, -k) for n in alike if (k := self.terms_of(node.site).get(n.site))]
        return [(node, 1.0), *terms] if terms else []

    def _fit(
        self,
        node: MatchedTensor,
        sources: list[MatchedTensor],
        measured: Measured,
        baseline: Gathered,
    ) -> None:
        compared = measured.distances.compared
        token_pairs = np.flatnonzero(compared[measured.row_sets[node]])[-_FIT_COLUMNS:]
        if not len(token_pairs):
            return
        self._terms[node.site] = {}
        sources = [n for n in sources if compared[measured.row_sets[n], token_pairs].all()]
        if not sources:
            return
        rows = np.stack(
            [
                joined_buckets(baseline, n.match.blocks[0].baseline)[token_pairs]
                for n in (node, *sources)
            ]
        )
        rows /= np.maximum(np.linalg.norm(rows[0], axis=1, keepdims=True), 1e-30)
        target, others = rows[0].ravel(), rows[1:].reshape(len(sources), -1)
        if not np.isfinite(rows).all():
            return
        plain = _plain_sums(len(sources))
        best = plain[np.linalg.norm(plain @ others - target, axis=1).argmin()]
        limit = 2 * _tolerance([node, *sources]) * np.linalg.norm(target)
        if np.linalg.norm(best @ others - target) > limit:
            best = np.linalg.lstsq(others.T, target, rcond=None)[0]
            best[np.abs(best) * np.linalg.norm(others, axis=1) < limit / 4] = 0
        if np.linalg.norm(best @ others - target) <= limit:
            pairs = zip(sources, best.tolist(), strict=True)
            self._terms[node.site] = {source.site: k for source, k in pairs if k}


def _remainders(
    sums: list[_Parts], measured: Measured, candidate: Gathered, baseline: Gathered
) -> tuple[Floats, Floats]:
    """Of sums that differ only in their nodes. Arrays are [sums, token pairs]."""
    distances, width = measured.distances, sums[0][0][0].match.blocks[0].width
    ours, theirs = _added(sums, candidate, "candidate"), _added(sums, baseline, "baseline")
    every = np.array([[measured.row_sets[node] for node, _ in parts] for parts in sums]).T
    own, terms = every[0], every[1:]
    factors = np.abs([k for _, k in sums[0][1:]])[:, None, None]
    sizes = np.sqrt(np.maximum(distances.baseline[terms], distances.candidate[terms]))
    size, inherited = (factors * sizes).sum(0), (factors * np.sqrt(distances.error[terms])).sum(0)
    tolerance = np.array([[_tolerance([node for node, _ in parts])] for parts in sums])
    norm = np.sqrt(distances.baseline[own])
    usable = np.isfinite(measured.rel_l2[every]).all(axis=0) & (norm > 0)
    norm[~(usable & (np.sqrt(squared_norm(theirs, width)) <= tolerance * size))] = np.nan
    rounding = np.array([[parts[0][0].unit_roundoff] for parts in sums])
    # Equal rows have sums that differ if only one run's were packed.
    remainder = np.sqrt(squared_norm(ours - theirs, width)) * ~distances.identical[every].all(
        axis=0
    )
    return remainder / norm, (rounding * size + _COEFFICIENT_SLACK * inherited) / norm


@cache
def _plain_sums(count: int) -> Floats:
    """The coefficients of every way to add a few of so many tensors."""
    subsets = [s for n in range(_MOST_TERMS) for s in combinations(range(count), n + 1)]
    return np.array([[float(i in s) for i in range(count)] for s in subsets])


def _tolerance(nodes: list[MatchedTensor]) -> float:
    """Of the first as a sum of the others. It fits no better than their rows are stored."""
    own = 1.5 * max(row_roundoff(site.spec.dtype) for site in nodes[0].match.hypothesis.baseline)
    specs = (site.spec for node in nodes for site in node.match.hypothesis.baseline)
    return PACKING_ERROR if own < PACKING_ERROR and any(map(may_be_packed, specs)) else own


def _added(sums: list[_Parts], side: Gathered, name: str) -> Floats:
    terms = [
        [(t, k) for node, k in parts for t in getattr(node.match.blocks[0], name)] for parts in sums
    ]
    return summed_buckets(side, [[t for t, _ in each] for each in terms], [k for _, k in terms[0]])
