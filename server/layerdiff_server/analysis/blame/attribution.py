"""Splitting each node's error, token by token, into what it was handed and what it made."""

from functools import partial

import numpy as np

from layerdiff_core.rows import BUCKETS, Rows
from layerdiff_server.analysis.align.blocks import Flags, Floats, joined_buckets
from layerdiff_server.analysis.align.gather import Gathered
from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame.choices import Choices
from layerdiff_server.analysis.blame.evidence import Evidence, Mark, Matrix
from layerdiff_server.analysis.blame.prediction import Prediction
from layerdiff_server.analysis.blame.sums import Sums
from layerdiff_server.analysis.measure.errors import Measured
from layerdiff_server.analysis.read.sites import TensorSite
from layerdiff_server.analysis.rounding import row_roundoff

_OFFSET_GAIN = 2.5

# Σd, Σ‖d‖² and the count over a site's suspicious rows, to tell a constant offset.
Offsets = dict[TensorSite, tuple[Floats, float, int]]


class Attribution:
    """Holds the little that one chunk of columns must know of those before it."""

    def __init__(self) -> None:
        self.grafted: frozenset[str] = frozenset()  # sites that hand on no error
        self.sums = Sums()
        self._prediction = Prediction()
        self.choices = Choices()
        self.shifts: dict[TensorSite, float] = {}  # of positions, where they are steady
        self._levels: dict[TensorSite, float] = {}
        self._steady: dict[tuple[TensorSite, int], float] = {}
        self.offsets: Offsets = {}

    def drop_shifted_positions(
        self, measured: Measured, tokens: Rows, candidate: Gathered, baseline: Gathered
    ) -> None:
        """Left padding may shift all of a sequence's positions, which rotary attention ignores."""
        for row_set, node in enumerate(measured.producers):
            for source in node.sources if node.from_leaf else ():
                is_count = source.is_choice and source.site.width == 1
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
        with np.errstate(all="ignore"):
            return self._weigh(Evidence.blank(sites, token_pairs), measured, candidate, baseline)

    def _weigh(
        self, evidence: Evidence, measured: Measured, candidate: Gathered, baseline: Gathered
    ) -> Evidence:
        distances = measured.distances
        errors = measured.worst_part.astype(np.float32)
        self.choices.read(measured, errors, candidate, baseline)
        self._note_levels(measured, errors)
        ids = [node.site.id for node in measured.row_sets]
        row_sets = list(measured.row_sets.values())
        ratios = (np.log(distances.candidate / distances.baseline) / 2).astype(np.float32)
        ratios[~np.isfinite(errors)] = np.nan
        widths = [sum(block.width for block in node.match.blocks) for node in measured.producers]
        sizes = np.sqrt(distances.baseline / np.array(widths)[:, None]).astype(np.float32)
        sizes[~distances.compared] = np.nan
        evidence.error[ids], evidence.log_ratio[ids] = errors[row_sets], ratios[row_sets]
        evidence.size[ids] = sizes[row_sets]
        self._prediction.note_sizes(measured, evidence)

        rerouted = self.choices.rerouted
        for row_set, node in enumerate(measured.producers):
            at = node.site.id
            evidence.own[at] = errors[row_set]
            handed = partial(self._inherited, node, measured, errors)
            evidence.inherited[at] = handed(node.sources)
            evidence.rank[at] = measured.rank[row_set]
            marks = evidence.marks[at]
            marks[distances.all_zero[row_set]] |= int(Mark.ALL_ZERO)
            marks |= int(Mark.REPLICAS_DIFFER) * int(measured.replicas_differ[row_set])
            if node.is_choice:
                self.choices.weigh(evidence, node)
                continue
            for source in node.sources:
                if (source_row_set := measured.row_sets[source]) in rerouted:
                    marks[rerouted[source_row_set]] |= int(Mark.EXCUSED)
                elif source.is_choice and node.from_leaf:
                    # An image's position ids are one row of the sample, not one of each patch.
                    ids = np.nan_to_num(
                        errors[source_row_set], nan=self._levels.get(source.site, 0)
                    )
                    marks[ids > 0] |= int(Mark.INTEGERS_DIFFER)
            if not node.is_router:  # what a call returns beside a choice may follow from it
                for other in node.site.call.outputs if node.site.is_output else ():
                    chooser = measured.by_site.get(other)
                    if chooser and chooser.is_choice and measured.row_sets[chooser] in rerouted:
                        marks[rerouted[measured.row_sets[chooser]]] |= int(Mark.EXCUSED)
            if row_set in self.choices.followers:
                marks[rerouted[row_set]] |= int(Mark.EXCUSED)
            self._prediction.predict(evidence, node, measured, handed)
            if self.grafted:  # the terms that were recorded are not those that were added
                continue
            if remainder := self.sums.remainder(node, measured, candidate, baseline):
                is_sum = np.isfinite(remainder[0])
                evidence.own[at, is_sum] = remainder[0][is_sum]
                evidence.floor[at, is_sum] = remainder[1][is_sum]
                marks[is_sum] = marks[is_sum] & ~np.uint8(Mark.EXCUSED | Mark.SHARP) | int(Mark.SUM)
        self._note_offsets(evidence, measured, candidate, baseline)
        return evidence

    def _inherited(
        self, node: MatchedTensor, measured: Measured, errors: Matrix, among: list[MatchedTensor]
    ) -> Matrix:
        """A source with no row for a token, such as an encoder's, hands on its usual error."""
        sources = [source for source in among if not source.is_choice]
        cast = 0.0
        if self.grafted:
            replaced = [
                source
                for source in sources
                if node.site not in source.site.twins
                and not self.grafted.isdisjoint(twin.key for twin in source.site.twins)
            ]
            sources = [source for source in sources if source not in replaced]
            cast = max(map(_cast_error, replaced), default=0.0)
        handed = errors[[measured.row_sets[source] for source in sources]]
        levels = np.array([self._levels.get(source.site, 0) for source in sources], np.float32)
        largest: Matrix = np.where(np.isnan(handed), levels[:, None], handed).max(
            axis=0, initial=cast
        )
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

    def _steadily_shifted(
        self, source: MatchedTensor, tokens: Rows, candidate: Gathered, baseline: Gathered
    ) -> Flags:
        block = source.match.blocks[0]
        gaps = joined_buckets(candidate, block.candidate) - joined_buckets(baseline, block.baseline)
        steady = np.zeros(len(tokens), bool)
        for token_pair in np.flatnonzero(gaps[:, 0]).tolist():
            name, previous = int(tokens["name"][token_pair]), int(tokens["previous"][token_pair])
            gap = float(gaps[token_pair, 0])
            if not previous or self._steady.get((source.site, previous ^ hash(gap))) == gap:
                self._steady[source.site, name ^ hash(gap)] = gap
                steady[token_pair], self.shifts[source.site] = True, gap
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


def _cast_error(node: MatchedTensor) -> float:
    """A grafted tensor is rounded to the candidate's dtype, and hands that error on."""
    ours, theirs = (
        row_roundoff(s.spec.dtype) for s in (node.site, node.match.hypothesis.baseline[0])
    )
    return ours if ours > theirs else 0.0
