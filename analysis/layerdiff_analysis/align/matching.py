"""Choosing among a site's hypotheses and views by how well the sketches fit."""

from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from layerdiff_analysis.align.blocks import Block, measure_blocks
from layerdiff_analysis.align.hypotheses import Hypotheses, Hypothesis
from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.align.views import Side, View, added, blocks_between, side_by_side
from layerdiff_analysis.read.sites import TensorSite

# A guess must fit at least this well in some layer. Unrelated rows are 1.0 or more apart.
_PLAUSIBLE_ERROR = 0.35
_FLOOR = 1e-4  # below this, one fit is as good as another


@dataclass(eq=False)
class Match:
    hypothesis: Hypothesis
    placement: str  # of the candidate's tensors across ranks
    blocks: tuple[Block, ...]
    key: tuple[object, ...]  # the same choice in another layer has the same key
    fit: float = 0.0

    @property
    def is_reordered(self) -> bool:
        return any(block.reordered for block in self.blocks)

    @property
    def description(self) -> str:
        """How the two sides were brought together, for the report."""
        hypothesis, words = self.hypothesis, []
        others = [site.call.label for site in hypothesis.baseline]
        if hypothesis.how == "sum":
            words.append("a (hidden, residual) pair against its sum")
        elif hypothesis.how == "fused" and len(hypothesis.candidate) > 1:
            words.append(f"joined with its siblings, against {others[0]}")
        elif hypothesis.how == "twin":
            place = "output" if hypothesis.baseline[0].is_output else "input"
            words.append(f"against the {place} of {others[0]}")
        elif others != [hypothesis.candidate[0].call.label]:
            words.append("against " + " + ".join(others))
        if self.is_reordered:
            words.append("columns in another order, so by norms and extremes only")
        ranks = {
            "replica": "each replica",
            "shard": "shards joined",
            "partial": "partial sums added",
        }
        return ", ".join(filter(None, [*words, ranks.get(self.placement)]))


def place_in_layer(site: TensorSite) -> tuple[str, bool, str]:
    """Equal for the same site in each layer."""
    return role(site.call.key.place), site.is_output, site.slot


def match_sites(
    sites: list[TensorSite], hypotheses: Hypotheses, candidate: Side, baseline: Side
) -> dict[TensorSite, Match]:
    found = {
        site: [m for o in hypotheses.of(site) for m in _matches(o, candidate, baseline)]
        for site in sites
    }
    settled = {s: m[0] for s, m in found.items() if len(m) == 1 and m[0].hypothesis.certain}
    doubtful = {site: matches for site, matches in found.items() if matches and site not in settled}
    _measure_fits([m for matches in doubtful.values() for m in matches], candidate, baseline)

    # Layers vote, so that a fault in one of them cannot pass for another way of matching.
    groups: dict[tuple[object, ...], list[TensorSite]] = {}
    for site, matches in doubtful.items():
        keys = frozenset(match.key for match in matches)
        groups.setdefault((place_in_layer(site), keys), []).append(site)
    for group in groups.values():
        best: dict[tuple[object, ...], dict[TensorSite, Match]] = {}
        for site in group:
            for match in sorted(doubtful[site], key=lambda match: match.fit):
                best.setdefault(match.key, {}).setdefault(site, match)
        ordered = [match.key for match in doubtful[group[0]]]
        key = min(ordered, key=lambda key: sum(np.log(m.fit) for m in best[key].values()))
        if any(m.hypothesis.certain or m.fit < _PLAUSIBLE_ERROR for m in best[key].values()):
            settled |= best[key]
    return settled


def _matches(hypothesis: Hypothesis, candidate: Side, baseline: Side) -> list[Match]:
    statistics_only = any(s.spec.statistics_only for s in hypothesis.sites)
    pairs = [
        (ours, theirs)
        for ours, theirs in product(
            _views(hypothesis.how, hypothesis.candidate, candidate),
            _views(hypothesis.how, hypothesis.baseline, baseline),
        )
        if ours.width == theirs.width
    ]
    if not pairs:
        return []
    # The same layout on both sides is compared rank by rank, whatever the ranks hold.
    ours, theirs = pairs[0]
    if ours.placement == theirs.placement == "replica" and (
        len(ours.pieces[0].copies) == len(theirs.pieces[0].copies)
    ):
        pairs = pairs[:1]
    key = (hypothesis.how, *map(place_in_layer, hypothesis.sites))
    return [
        Match(hypothesis, ours.placement, blocks_between(ours, theirs, statistics_only), key)
        for ours, theirs in pairs
    ]


def _views(how: str, sites: tuple[TensorSite, ...], side: Side) -> list[View]:
    each = [side.views(site) for site in sites]
    if len(sites) == 1:
        return each[0]
    if how == "sum":
        return [
            reduce(added, views) for views in product(*each) if views[0].width == views[1].width
        ]
    return [side_by_side(list(v)) for v in product(*each) if len({x.placement for x in v}) == 1]


def _measure_fits(matches: list[Match], candidate: Side, baseline: Side) -> None:
    blocks = list(dict.fromkeys(block for match in matches for block in match.blocks))
    if not blocks:
        return
    distances = measure_blocks(blocks, candidate.gathered, baseline.gathered)
    number = {block: index for index, block in enumerate(blocks)}
    for match in matches:
        at = [number[block] for block in match.blocks]
        usable = (distances.compared[at] & ~distances.nonfinite[at]).all(axis=0)
        error, size = distances.error[at].sum(axis=0), distances.baseline[at].sum(axis=0)
        errors = np.sqrt(error[usable] / np.maximum(size[usable], 1e-60))
        match.fit = float(np.clip(np.median(errors), _FLOOR, 1.0)) if len(errors) else 1.0
