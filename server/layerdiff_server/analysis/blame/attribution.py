"""Splitting each node's error, token by token, into what it was handed and what it made."""

import numpy as np

from layerdiff_core.rows import BUCKETS, Rows
from layerdiff_server.analysis.align.blocks import Flags, Floats, joined_buckets, places_of
from layerdiff_server.analysis.align.gather import Gathered
from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame.conditioning import Conditioning
from layerdiff_server.analysis.blame.evidence import Evidence, Mark, Matrix
from layerdiff_server.analysis.blame.sums import Sums
from layerdiff_server.analysis.measure.errors import Measured
from layerdiff_server.analysis.read.sites import TensorSite

_MOST_EXPERTS_CHOSEN = 8
_OFFSET_GAIN = 2.5

# Σd, Σ‖d‖² and the count over a site's suspicious rows, to tell a constant offset.
Offsets = dict[TensorSite, tuple[Floats, float, int]]


class Attribution:
    """Holds the little that one chunk of columns must know of those before it."""

    def __init__(self) -> None:
        self._sums = Sums()
        self._conditioning = Conditioning()
        self._levels: dict[TensorSite, float] = {}
        self._shifts: dict[tuple[TensorSite, int], float] = {}
        self.offsets: Offsets = {}

    def drop_shifted_positions(
        self, measured: Measured, tokens: Rows, candidate: Gathered, baseline: Gathered
    ) -> None:
        """Left padding may shift all of a sequence's positions, which rotary attention ignores."""
        for row_set, node in enumerate(measured.producers):
            for source in node.sources if node.from_leaf else ():
                is_count = source.is_decision and source.site.width == 1
                if is_count and (measured.rel_l2[measured.row_sets[source]] > 0).any():
                    steady = self._steadily_shifted(source, tokens, candidate, baseline)
                    measured.distances.compared[row_set, steady] = False
                    measured.rel_l2[row_set, steady] = measured.worst_part[row_set, steady] = np.nan

    def weigh(
        self,
        sites: int,
        token_pairs: Rows,
        measured: Measured,
        candidate: Gathered,
        baseline: Gathered,
    ) -> Evidence:
        evidence = Evidence.blank(sites, token_pairs)
        distances = measured.distances
        errors = measured.worst_part.astype(np.float32)
        self._note_levels(measured, errors)
        self._conditioning.note_sizes(measured)
        rerouted = _rerouted(measured, errors, candidate, baseline)
        ids = [node.site.id for node in measured.row_sets]
        row_sets = list(measured.row_sets.values())
        with np.errstate(all="ignore"):
            ratios = (np.log(distances.candidate / distances.baseline) / 2).astype(np.float32)
        ratios[~np.isfinite(errors)] = np.nan
        evidence.error[ids], evidence.log_ratio[ids] = errors[row_sets], ratios[row_sets]

        positions = token_pairs["position"] * token_pairs["causal"]
        for row_set, node in enumerate(measured.producers):
            at = node.site.id
            sources = {measured.row_sets[source]: source for source in node.sources}
            evidence.own[at] = errors[row_set]
            evidence.inherited[at] = self._inherited(node, measured, errors)
            uncompared_modules = min(1 + 1.2 * node.uncompared_modules**0.5, 8)
            evidence.floor[at] = (
                node.unit_roundoff * uncompared_modules + node.roundoff_per_position * positions
            )
            evidence.rank[at] = measured.rank[row_set]
            marks = evidence.marks[at]
            marks[distances.all_zero[row_set]] |= int(Mark.ALL_ZERO)
            marks |= int(Mark.REPLICAS_DIFFER) * int(measured.replicas_differ[row_set])
            for source_row_set, source in sources.items():
                if source_row_set in rerouted:
                    marks[rerouted[source_row_set]] |= int(Mark.EXCUSED)
                elif source.is_decision and node.from_leaf:
                    marks[errors[source_row_set] > 0] |= int(Mark.INTEGERS_DIFFER)
            if node.is_decision:
                self._weigh_decision(evidence, node, candidate, baseline)
                continue
            if node.site.is_output and not node.is_router:
                for other in node.site.call.outputs:  # scores that follow a choice
                    chooser = next(
                        (u for u in rerouted if measured.producers[u].site is other), None
                    )
                    if chooser is not None and (
                        not node.site.main or node.site.width == other.width
                    ):
                        marks[rerouted[chooser]] |= int(Mark.EXCUSED)
            self._conditioning.allow(evidence, node, measured)
            if remainder := self._sums.remainder(node, measured, candidate, baseline):
                is_sum = np.isfinite(remainder[0])
                evidence.own[at, is_sum] = remainder[0][is_sum]
                evidence.floor[at, is_sum] = remainder[1][is_sum]
                marks[is_sum] = marks[is_sum] & ~np.uint8(Mark.EXCUSED) | int(Mark.SUM)
        self._note_offsets(evidence, measured, candidate, baseline)
        return evidence

    def _inherited(self, node: MatchedTensor, measured: Measured, errors: Matrix) -> Matrix:
        """A source with no row for a token, such as an encoder's, hands on its usual error."""
        sources = [source for source in node.sources if not source.is_decision]
        handed = errors[[measured.row_sets[source] for source in sources]]
        levels = np.array([self._levels.get(source.site, 0) for source in sources], np.float32)
        largest: Matrix = np.where(np.isnan(handed), levels[:, None], handed).max(axis=0, initial=0)
        return largest

    def _note_levels(self, measured: Measured, errors: Matrix) -> None:
        counts = (~np.isnan(errors)).sum(axis=1)
        ordered = np.sort(errors, axis=1)
        high = ordered[np.arange(len(errors)), counts * 3 // 4]
        peak = ordered[np.arange(len(errors)), np.maximum(counts - 1, 0)]
        high = np.maximum(high, peak / 4)  # every row may attend to the one that is broken
        for node, row_set in measured.row_sets.items():
            if counts[row_set]:
                self._levels[node.site] = float(high[row_set])

    def _weigh_decision(
        self, evidence: Evidence, node: MatchedTensor, candidate: Gathered, baseline: Gathered
    ) -> None:
        """A router's error is 1 for a token that it sent to other experts, and 0 otherwise."""
        at, block = node.site.id, node.match.blocks[0]
        chooses = node.site.is_output and any(source.site.is_float for source in node.sources)
        if not chooses or not block.is_plain:
            evidence.own[at] = np.nan
            return
        ours, theirs = (
            side.pool[places_of(side, terms[0])]
            for side, terms in ((candidate, block.candidate), (baseline, block.baseline))
        )
        other_sum = ours["buckets"].sum(axis=1) != theirs["buckets"].sum(axis=1)
        other_set = other_sum | ~np.isclose(ours["norm"], theirs["norm"], rtol=1e-6)
        evidence.own[at] = np.where(np.isnan(evidence.own[at]), np.nan, other_set)
        evidence.floor[at] = np.inf  # judged by its rate, not by gain
        if block.width <= BUCKETS:
            evidence.choices[at] = np.where(
                np.arange(BUCKETS) < block.width, ours["buckets"], np.nan
            )

    def _steadily_shifted(
        self, source: MatchedTensor, tokens: Rows, candidate: Gathered, baseline: Gathered
    ) -> Flags:
        block = source.match.blocks[0]
        gaps = joined_buckets(candidate, block.candidate) - joined_buckets(baseline, block.baseline)
        steady = np.zeros(len(tokens), bool)
        for token_pair in np.flatnonzero(gaps[:, 0]).tolist():
            name, previous = int(tokens["name"][token_pair]), int(tokens["previous"][token_pair])
            gap = float(gaps[token_pair, 0])
            if not previous or self._shifts.get((source.site, previous ^ hash(gap))) == gap:
                self._shifts[source.site, name ^ hash(gap)] = gap
                steady[token_pair] = True
        return steady

    def _note_offsets(
        self, evidence: Evidence, measured: Measured, candidate: Gathered, baseline: Gathered
    ) -> None:
        suspicious = (evidence.gains() > _OFFSET_GAIN) & np.isfinite(evidence.own)
        counts = suspicious.sum(axis=1)
        for node in measured.producers:
            if 2 * counts[node.site.id] > len(evidence.token_pairs):
                block, rows = node.match.blocks[0], suspicious[node.site.id]
                gaps = joined_buckets(candidate, block.candidate) - joined_buckets(
                    baseline, block.baseline
                )
                lengths = np.linalg.norm(gaps[rows], axis=1)
                total, squares, count = self.offsets.get(node.site, (np.zeros(BUCKETS), 0.0, 0))
                self.offsets[node.site] = (
                    total + gaps[rows].sum(axis=0),
                    squares + float(lengths @ lengths),
                    count + len(lengths),
                )


def _rerouted(
    measured: Measured, errors: Matrix, candidate: Gathered, baseline: Gathered
) -> dict[int, Flags]:
    """By unit, the tokens for which it shows that the two runs chose different experts."""
    rerouted = {}
    one_sided = measured.distances.candidate_only
    for row_set, node in enumerate(measured.producers):
        if node.is_decision:
            if node.site.is_output and any(source.site.is_float for source in node.sources):
                rerouted[row_set] = errors[row_set] > 0
        elif node.is_router and not any(not s.is_float for s in node.site.call.outputs):
            rerouted[row_set] = _order_changed(node, candidate, baseline)
        elif not node.site.spec.logits and one_sided[row_set].any():
            rerouted[row_set] = one_sided[row_set]
    return rerouted


def _order_changed(node: MatchedTensor, candidate: Gathered, baseline: Gathered) -> Flags:
    """For a router whose choice is made out of sight: whether its best scores changed places."""
    block = node.match.blocks[0]
    count = min(_MOST_EXPERTS_CHOSEN, max(block.width // 2, 1))
    orders = []
    for side, terms in ((candidate, block.candidate), (baseline, block.baseline)):
        places = places_of(side, terms[0])
        if block.width <= BUCKETS:
            scores = side.pool["buckets"][places, : block.width]
        else:
            unknown = np.zeros(terms[0].width)
            scores = np.stack([side.whole.get(place, unknown) for place in places.tolist()])
        order = np.argsort(-scores, axis=1, kind="stable")[:, : count + 1]
        tied = (np.diff(np.take_along_axis(scores, order, axis=1), axis=1) == 0).any(axis=1)
        orders.append((order[:, :count], tied & scores.any(axis=1)))
    (ours, our_tie), (theirs, their_tie) = orders
    return np.asarray((ours != theirs).any(axis=1) | our_tie | their_tie)
