"""Choices, such as a router's experts or an indexer's keys: which differ, and which may."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.blocks import Flags, Floats, places_of
from layerdiff_analysis.align.gather import Gathered
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.evidence import Evidence, Mark, Matrix
from layerdiff_analysis.measure.errors import Measured
from layerdiff_analysis.read.sites import TensorSite
from layerdiff_analysis.rounding import row_roundoff
from layerdiff_core.rows import BUCKETS

_MOST_CHOSEN = 8  # by a router whose choice is made out of sight
_TIE_STEPS = 8  # scores may be rounded again after a softmax or a sigmoid
_LEAST_ROWS = 8  # that show a choice to be the top of its scores
Pair = tuple[Floats, Floats]  # the candidate's rows and the baseline's; NaN where they are unknown


@dataclass(eq=False)
class Choice:
    flips: Floats  # how many of a token's picks the baseline lacks
    ids: Pair | None
    scores: Pair | None
    unit_roundoff: float  # of those scores


class Choices:
    def __init__(self) -> None:
        self.reached: dict[TensorSite, NDArray[np.bool_]] = {}  # each expert, by a compared token
        self.rerouted: dict[int, Flags] = {}  # by row set: the tokens that went another way
        self.followers: set[int] = set()  # row sets whose own values follow from a choice
        self._found: dict[MatchedTensor, Choice] = {}
        self._follows: dict[TensorSite, float] = {}  # rows; NaN once one was not its scores' top

    def read(
        self, measured: Measured, errors: Matrix, candidate: Gathered, baseline: Gathered
    ) -> None:
        """Begin a chunk. Weights that follow a choice are compared whatever its order."""
        self.rerouted, self._found, self.followers = {}, {}, set()
        one_sided = measured.distances.candidate_only
        for row_set, node in enumerate(measured.producers):
            if node.is_choice and chooses(node):
                choice = self._found[node] = _choice(
                    node, measured, errors[row_set], candidate, baseline
                )
                self.rerouted[row_set] = choice.flips > 0
                for follower in _followers(node, measured):
                    at = measured.row_sets[follower]
                    self.rerouted[at] = choice.flips > 0
                    self.followers.add(at)
                    errors[at] = _without_order(
                        follower, choice, errors[at], errors[row_set], candidate, baseline
                    )
                if choice.ids and choice.scores:
                    self._note_reached(node, choice.ids[0], choice.scores[0].shape[1])
        explained = {id(score) for node in self._found for score in _scorers(node, measured)}
        for row_set, node in enumerate(measured.producers):
            if (
                node.is_router
                and id(node) not in explained
                and (scores := _rows(node, candidate, baseline))
            ):
                self.rerouted.setdefault(row_set, _order_changed(*scores))
                if (scores[1] == 0).any(axis=1).all():  # only the chosen experts have a weight
                    self.followers.add(row_set)
                    self.rerouted[row_set] = ((scores[0] == 0) != (scores[1] == 0)).any(axis=1)
            elif (
                not (node.is_choice or node.site.spec.logits)
                and one_sided[row_set].any()
                and _is_given_some_tokens(row_set, one_sided | measured.distances.compared)
            ):
                self.rerouted.setdefault(row_set, one_sided[row_set])

    def weigh(self, evidence: Evidence, node: MatchedTensor) -> None:
        """Set `own` to each token's flips, and `floor` to those that its scores' near ties give."""
        at, choice = node.site.id, self._found.get(node)
        if choice is None:
            evidence.own[at] = np.nan
            return
        count = node.site.width
        evidence.own[at] = np.where(np.isnan(evidence.own[at]), np.nan, choice.flips)
        if choice.ids and count <= BUCKETS:
            evidence.choices[at] = np.pad(
                choice.ids[0], ((0, 0), (0, BUCKETS - count)), constant_values=np.nan
            ).astype(np.float32)
        if choice.ids and choice.scores:
            by_scores, no_tie = self._by_margins(
                node, choice.ids, choice.scores, choice.unit_roundoff
            )
            evidence.floor[at] = by_scores
            evidence.marks[at][no_tie & (choice.flips > 0)] |= int(Mark.NO_TIE)

    def _by_margins(
        self, node: MatchedTensor, ids: Pair, scores: Pair, unit_roundoff: float
    ) -> tuple[Floats, Flags]:
        (ours, theirs), (count, experts) = scores, (ids[0].shape[1], scores[0].shape[1])
        ordered = -np.sort(-theirs, axis=1)
        is_share = (theirs >= 0).all() and (theirs <= 1).all()  # rounding is then relative
        size = np.abs(ordered[:, count - 1]) + (0 if is_share else 1)
        rounding, tie = unit_roundoff * size, _TIE_STEPS * node.unit_roundoff * size
        # Each score that lies within the error of the last pick's may change places with it.
        low, high = max(count - 1 - count // 2, 0), min(count + count // 2, experts - 1)
        density = (high - low) / np.maximum(ordered[:, low] - ordered[:, high], rounding + 1e-30)
        error = np.hypot(np.sqrt(np.square(ours - theirs).mean(axis=1)), rounding)
        expected = error * density * np.pi**-0.5

        def shortfall(picks: Floats, values: Floats) -> Floats:
            """How far the worst pick lies below the scores' own top, in near ties."""
            places = np.clip(np.nan_to_num(picks), 0, experts - 1).astype(np.intp)
            worst = np.take_along_axis(values, places, axis=1).min(axis=1)
            return np.asarray((np.sort(values, axis=1)[:, -count] - worst) / tie)

        known = np.isfinite(ours + theirs).all(axis=1) & np.isfinite(ids[0] + ids[1]).all(axis=1)
        follows = (shortfall(ids[1], theirs)[known] <= 0).all()
        self._follows[node.site] = (
            self._follows.get(node.site, 0) + known.sum() if follows else np.nan
        )
        return expected, known & (shortfall(ids[0], ours) > 1) & (
            self._follows[node.site] >= _LEAST_ROWS
        )

    def _note_reached(self, node: MatchedTensor, ids: Floats, experts: int) -> None:
        reached = self.reached.setdefault(node.site, np.zeros(experts, bool))
        reached[ids[(ids >= 0) & (ids < len(reached))].astype(np.intp)] = True


def chooses(node: MatchedTensor) -> bool:
    """As opposed to counting, as positions do."""
    if node.owner is None or not node.match.blocks[0].is_plain or node.site.spec.dtype == "bool":
        return False
    if node.site.is_output:
        return any(site.is_float for site in node.site.call.inputs)
    return any(source.is_router and source.site.width > node.site.width for source in node.sources)


def _is_given_some_tokens(row_set: int, has_row: Flags) -> bool:
    """As an expert is. If it gets them all, the baseline lacks rows because they were unmapped."""
    first = has_row[(has_row & has_row[row_set]).any(axis=1).argmax()]
    return bool((first & ~has_row[row_set]).any())


def _beside(node: MatchedTensor, measured: Measured) -> list[MatchedTensor]:
    sites = node.site.call.outputs if node.site.is_output else node.site.call.inputs
    return [measured.by_site[site] for site in sites if site.is_float and site in measured.by_site]


def _scorers(node: MatchedTensor, measured: Measured) -> list[MatchedTensor]:
    near = [*_beside(node, measured), *reversed(node.sources)]
    found = (measured.producers[measured.row_sets[n]] for n in near if n.is_router)
    return [n for n in found if n.site.width > node.site.width]


def _followers(node: MatchedTensor, measured: Measured) -> list[MatchedTensor]:
    return [n for n in _beside(node, measured) if n.site.width == node.site.width]


def _choice(
    node: MatchedTensor, measured: Measured, errors: Matrix, candidate: Gathered, baseline: Gathered
) -> Choice:
    flips, ids = (errors > 0).astype(np.float64), _rows(node, candidate, baseline)
    if ids is not None:
        ours, theirs = ids
        for row in np.flatnonzero(flips > 0).tolist():
            if np.isfinite(ours[row] + theirs[row]).all():
                flips[row] = max(
                    len(set(a) - set(b)) for a, b in _both_ways(ours[row], theirs[row])
                )
    for scorer in _scorers(node, measured):
        if scores := _rows(scorer, candidate, baseline):
            sites = scorer.match.hypothesis.candidate + scorer.match.hypothesis.baseline
            return Choice(flips, ids, scores, max(row_roundoff(site.spec.dtype) for site in sites))
    return Choice(flips, ids, None, 0.0)


def _both_ways(ours: Floats, theirs: Floats) -> tuple[tuple[Any, Any], ...]:
    return (ours.tolist(), theirs.tolist()), (theirs.tolist(), ours.tolist())


def _without_order(
    node: MatchedTensor,
    choice: Choice,
    errors: Matrix,
    moved: Matrix,
    candidate: Gathered,
    baseline: Gathered,
) -> Any:
    weights = _rows(node, candidate, baseline)
    if choice.ids is None or weights is None:
        return np.where(moved > 0, np.nan, errors)
    ours, theirs = (
        np.take_along_axis(values, ids.argsort(axis=1), axis=1)
        for values, ids in zip(weights, choice.ids, strict=True)
    )
    reordered = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    return np.where((moved > 0) & np.isfinite(errors + reordered), reordered, errors)


def _rows(node: MatchedTensor, candidate: Gathered, baseline: Gathered) -> Pair | None:
    """A narrow row is its own summary. A wider one is known if it was kept whole."""
    block, rows = node.match.blocks[0], []
    if not block.is_plain or (block.width > BUCKETS and not (candidate.whole and baseline.whole)):
        return None
    for side, terms in ((candidate, block.candidate), (baseline, block.baseline)):
        places = places_of(side, terms[0])
        if block.width <= BUCKETS:
            values = side.pool["buckets"][places, : block.width].astype(np.float64)
            values[places == 0] = np.nan
        else:
            unknown = np.full(block.width, np.nan)
            values = np.array(
                [side.whole.get(place, unknown) for place in places.tolist()], np.float64
            )
        rows.append(values)
    return (rows[0], rows[1]) if np.isfinite(rows[0] + rows[1]).any() else None


def _order_changed(*sides: Floats) -> Flags:
    """For a router whose choice is made out of sight: whether its best scores changed places."""
    count = min(_MOST_CHOSEN, max(sides[0].shape[1] // 2, 1))
    orders, tied = [], np.zeros(len(sides[0]), bool)
    for scores in sides:
        order = np.argsort(-scores, axis=1, kind="stable")[:, : count + 1]
        ties = (np.diff(np.take_along_axis(scores, order, axis=1), axis=1) == 0).any(axis=1)
        tied |= ties & scores.any(axis=1)
        orders.append(order[:, :count])
    return np.asarray((orders[0] != orders[1]).any(axis=1) | tied)
