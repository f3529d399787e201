"""Distances between next-token distributions, from their top entries or from whole rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.blocks import Flags, Floats, places_of
from layerdiff_analysis.align.gather import Gathered
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_core.format.sketch import squared_norm
from layerdiff_core.rows import BUCKETS, Rows

TOP_OVERLAP = 8
# The mass outside the top entries comes from a float32 log-sum-exp, so less than this is noise.
_LEAST_REST = 1e-5
_TAIL_MARGIN = 3.0


@dataclass(eq=False)
class Divergence:
    """Arrays are [token pairs], NaN where either side has no logits."""

    kl: Floats
    js: Floats
    topk: Floats
    top1: Flags
    exact: Flags  # otherwise KL and JS are lower bounds
    left_out: Floats  # a generous estimate of what that bound leaves out of KL


def measure_divergences(
    nodes: list[MatchedTensor], candidate: Gathered, baseline: Gathered
) -> dict[MatchedTensor, Divergence]:
    return {
        node: found
        for node in nodes
        if node.site.main and (node.site.spec.logits or node.is_router)
        if (found := _divergence(node, candidate, baseline))
    }


def output_of(divergences: dict[MatchedTensor, Divergence]) -> MatchedTensor | None:
    """The model's logits, as opposed to its routers' scores."""
    return next((node for node in divergences if node.site.spec.logits), None)


def _divergence(node: MatchedTensor, candidate: Gathered, baseline: Gathered) -> Divergence | None:
    """For logits and router scores."""
    hypothesis, block = node.match.hypothesis, node.match.blocks[0]
    ours, theirs = candidate.tops.get(node.site.id), baseline.tops.get(hypothesis.baseline[0].id)
    has_tops = ours is not None and theirs is not None and node.match.placement in ("", "replica")
    if not block.is_plain or not (has_tops or node.is_router):
        return None
    token_pairs = candidate.index.shape[2]
    kl, js, topk = (np.full(token_pairs, np.nan) for _ in range(3))
    top1, exact = np.zeros((2, token_pairs), bool)
    result = Divergence(kl, js, topk, top1, exact, np.zeros(token_pairs))
    with np.errstate(all="ignore"):
        c, r = places_of(candidate, block.candidate[0]), places_of(baseline, block.baseline[0])
        if has_tops and ours is not None and theirs is not None:
            gaps = candidate.pool["buckets"][c] - baseline.pool["buckets"][r]
            shift = gaps.sum(axis=1, dtype=np.float64) / block.width  # a softmax ignores it
            variance = squared_norm(gaps, block.width) / block.width - shift**2
            _from_tops(result, ours, theirs, np.maximum(variance, 0))
        if block.width <= BUCKETS:
            at = np.flatnonzero((c > 0) & (r > 0))
            rows = [
                s.pool["buckets"][p[at], : block.width] for s, p in ((candidate, c), (baseline, r))
            ]
            _from_whole(result, at, *rows)
        elif candidate.whole and baseline.whole:
            for token_pair in range(token_pairs):
                if c[token_pair] in candidate.whole and r[token_pair] in baseline.whole:
                    rows = [
                        candidate.whole[c[token_pair]][None],
                        baseline.whole[r[token_pair]][None],
                    ]
                    _from_whole(result, np.array([token_pair]), *rows)
    return result


def _from_tops(result: Divergence, ours: Rows, theirs: Rows, variance: Floats) -> None:
    """Lumping the ids that are not in both lists together can only shrink KL and JS."""
    at = np.flatnonzero(np.isfinite(ours["logsumexp"]) & np.isfinite(theirs["logsumexp"]))
    ours, theirs = ours[at], theirs[at]
    same = (theirs["ids"][:, :, None] == ours["ids"][:, None, :]) & (theirs["ids"] >= 0)[:, :, None]
    p, q = (
        np.exp(t["values"] - t["logsumexp"][:, None].astype(np.float64)) for t in (theirs, ours)
    )
    p, q = p * same.any(axis=2), np.einsum("nij,nj->ni", same, q)
    p, q = (np.column_stack([x, np.maximum(1 - x.sum(axis=1), _LEAST_REST)]) for x in (p, q))
    result.kl[at], result.js[at] = _kl_and_js(
        p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    )
    # Within the lump, KL is about half the variance of the logits' errors.
    shared = np.where(p[:, :-1] * q[:, :-1] > 0, np.log(q[:, :-1] / p[:, :-1]), np.nan)
    seen = np.nansum(shared**2, axis=1) / np.maximum(np.isfinite(shared).sum(axis=1), 1)
    result.left_out[at] = _TAIL_MARGIN * p[:, -1] * np.fmax(variance[at], seen) / 2
    count = np.minimum((theirs["ids"] >= 0).sum(axis=1), TOP_OVERLAP)
    result.topk[at] = same[:, :TOP_OVERLAP, :TOP_OVERLAP].sum(axis=(1, 2)) / count
    result.top1[at] = ours["ids"][:, 0] == theirs["ids"][:, 0]


def _from_whole(
    result: Divergence, at: NDArray[np.intp], ours: NDArray[Any], theirs: NDArray[Any]
) -> None:
    p, q = _probabilities(theirs), _probabilities(ours)
    result.kl[at], result.js[at] = _kl_and_js(p, q)
    # The top 8 of 8 experts would always agree.
    count = max(min(TOP_OVERLAP, p.shape[1] // 4), 1)
    a, b = (np.argsort(-x, axis=1, kind="stable")[:, :count] for x in (p, q))
    result.topk[at] = (a[:, :, None] == b[:, None, :]).sum(axis=(1, 2)) / count
    result.top1[at], result.exact[at], result.left_out[at] = a[:, 0] == b[:, 0], True, 0


def _probabilities(scores: NDArray[Any]) -> Floats:
    values = scores.astype(np.float64)
    if not values.size:
        return values
    if values.min() < 0 or not np.allclose(values.sum(axis=1), 1, atol=0.01):
        values = np.exp(values - values.max(axis=1, keepdims=True))
    return np.asarray(values / values.sum(axis=1, keepdims=True))


def _kl_and_js(p: Floats, q: Floats) -> tuple[Floats, Floats]:
    def kl(a: Floats, b: Floats) -> Floats:
        return np.asarray(np.maximum(np.where(a == 0, 0, a * np.log(a / b)).sum(axis=1), 0))

    middle = (p + q) / 2
    return kl(p, q), (kl(p, middle) + kl(q, middle)) / 2
