"""Glue code that only adds tensors, such as a residual connection.

Sketches are linear. Where the baseline shows that a tensor is a sum of earlier ones, the error
that it inherits is known exactly, and whatever remains was made on the spot.
"""

from functools import cache
from itertools import combinations

import numpy as np

from layerdiff_analysis.align.blocks import Floats, joined_buckets
from layerdiff_analysis.align.gather import Gathered
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.measure.errors import Measured
from layerdiff_analysis.read.sites import TensorSite
from layerdiff_analysis.rounding import row_roundoff
from layerdiff_core.format.sketch import squared_norm

_CONSIDERED = 7
_MOST_TERMS = 3
_LEAST_WIDTH = 16  # fewer numbers fit some sum by chance
_FIT_COLUMNS = 32
_COEFFICIENT_SLACK = 0.02


class Sums:
    def __init__(self) -> None:
        self._terms: dict[TensorSite, dict[TensorSite, float]] = {}

    def terms_of(self, site: TensorSite) -> dict[TensorSite, float]:
        return self._terms.get(site, {})

    def remainder(
        self, node: MatchedTensor, measured: Measured, candidate: Gathered, baseline: Gathered
    ) -> tuple[Floats, Floats] | None:
        """The node's own relative error and what rounding allows; NaN where it is not that sum."""
        if node.from_leaf or len(node.match.blocks) > 1 or node.site.width < _LEAST_WIDTH:
            return None
        if not self._terms.get(node.site, True):
            return None
        width = node.match.blocks[0].width
        alike = [n for n in node.sources if [b.width for b in n.match.blocks] == [width]]
        sources = list({measured.row_sets[n]: n for n in alike if n.site.is_float}.values())
        if node.site not in self._terms:
            self._fit(node, sources[-_CONSIDERED:], measured, baseline)
        terms = [(n, k) for n in alike if (k := self._terms.get(node.site, {}).get(n.site))]
        if not terms:
            return None

        distances, row_set = measured.distances, measured.row_sets[node]
        ours, theirs = _buckets(node, candidate, "candidate"), _buckets(node, baseline, "baseline")
        size, inherited = np.zeros(len(ours)), np.zeros(len(ours))
        usable = np.isfinite(measured.rel_l2[row_set])
        for source, coefficient in terms:
            at = measured.row_sets[source]
            ours = ours - coefficient * _buckets(source, candidate, "candidate")
            theirs = theirs - coefficient * _buckets(source, baseline, "baseline")
            size += abs(coefficient) * np.sqrt(
                np.maximum(distances.baseline[at], distances.candidate[at])
            )
            inherited += abs(coefficient) * np.sqrt(distances.error[at])
            usable &= np.isfinite(measured.rel_l2[at])
        norm = np.sqrt(distances.baseline[row_set])
        usable &= (norm > 0) & (np.sqrt(squared_norm(theirs, width)) <= _tolerance(node) * size)
        norm = np.where(usable, norm, np.nan)
        allowed = node.unit_roundoff * size + _COEFFICIENT_SLACK * inherited
        return np.sqrt(squared_norm(ours - theirs, width)) / norm, allowed / norm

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
        rows = np.stack([_buckets(n, baseline, "baseline")[token_pairs] for n in (node, *sources)])
        rows /= np.maximum(np.linalg.norm(rows[0], axis=1, keepdims=True), 1e-30)
        target, others = rows[0].ravel(), rows[1:].reshape(len(sources), -1)
        if not np.isfinite(rows).all():
            return
        plain = _plain_sums(len(sources))
        best = plain[np.linalg.norm(plain @ others - target, axis=1).argmin()]
        limit = 2 * _tolerance(node) * np.linalg.norm(target)
        if np.linalg.norm(best @ others - target) > limit:
            best = np.linalg.lstsq(others.T, target, rcond=None)[0]
            best[np.abs(best) * np.linalg.norm(others, axis=1) < limit / 4] = 0
        if np.linalg.norm(best @ others - target) <= limit:
            pairs = zip(sources, best.tolist(), strict=True)
            self._terms[node.site] = {source.site: k for source, k in pairs if k}


@cache
def _plain_sums(count: int) -> Floats:
    """The coefficients of every way to add a few of so many tensors."""
    subsets = [s for n in range(_MOST_TERMS) for s in combinations(range(count), n + 1)]
    return np.array([[float(i in s) for i in range(count)] for s in subsets])


def _tolerance(node: MatchedTensor) -> float:
    return 1.5 * max(row_roundoff(site.spec.dtype) for site in node.match.hypothesis.baseline)


def _buckets(node: MatchedTensor, side: Gathered, name: str) -> Floats:
    return joined_buckets(side, getattr(node.match.blocks[0], name))
