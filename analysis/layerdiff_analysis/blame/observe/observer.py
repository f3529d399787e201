"""The evidence of one chunk of tokens: each row's error, its size, and what excuses it."""

import numpy as np

from layerdiff_analysis.align.blocks import Flags, Floats, joined_buckets
from layerdiff_analysis.align.gather import Gathered
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.evidence import Evidence, Mark, Matrix
from layerdiff_analysis.blame.observe.choices import Choices
from layerdiff_analysis.blame.observe.sums import Sums
from layerdiff_analysis.measure.errors import Measured
from layerdiff_analysis.read.sites import TensorSite
from layerdiff_core.rows import BUCKETS, Rows

_OFFSET_GAIN = 2.5

# Σd, Σ‖d‖² and the count over a site's suspicious rows, to tell a constant offset.
Offsets = dict[TensorSite, tuple[Floats, float, int]]


class Observer:
    """Turns each chunk's distances into evidence. It keeps the little that later chunks need."""

    def __init__(self) -> None:
        self.is_grafted = False
        self.sums = Sums()
        self.choices = Choices()
        self.shifts: dict[TensorSite, float] = {}  # of positions, where they are steady
        self.offsets: Offsets = {}
        self._steady: dict[tuple[TensorSite, int], float] = {}
        self._wrong_ids: dict[TensorSite, bool] = {}  # in the last chunk that had rows of them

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

    def observe(
        self,
        sites: int,
        token_pairs: Rows,
        measured: Measured,
        candidate: Gathered,
        baseline: Gathered,
    ) -> Evidence:
        """All of the evidence but `inherited` and `floor`, which are left to the prediction."""
        evidence, errors = (
            Evidence.blank(sites, token_pairs),
            measured.worst_part.astype(np.float32),
        )
        with np.errstate(all="ignore"):
            self.choices.read(measured, errors, candidate, baseline)
            _fill_rows(evidence, measured, errors)
            for node, row_set in measured.row_sets.items():
                if node.is_choice and not np.isnan(errors[row_set]).all():
                    self._wrong_ids[node.site] = bool((errors[row_set] > 0).any())
            for row_set, node in enumerate(measured.producers):
                at = node.site.id
                evidence.own[at], evidence.rank[at] = errors[row_set], measured.rank[row_set]
                evidence.marks[at, measured.distances.all_zero[row_set]] |= int(Mark.ALL_ZERO)
                if measured.replicas_differ[row_set]:
                    evidence.marks[at] |= int(Mark.REPLICAS_DIFFER)
                if node.is_choice:
                    self.choices.weigh(evidence, node)
                    continue
                self._mark_choices(evidence, node, measured)
                # Under `isolate` the model adds the baseline's tensors, not the recorded ones.
                if not self.is_grafted:
                    self._mark_sum(evidence, node, measured, candidate, baseline)
        return evidence

    def _mark_choices(self, evidence: Evidence, node: MatchedTensor, measured: Measured) -> None:
        """Mark the rows that were routed elsewhere, and those that were given other integers."""
        marks, rerouted = evidence.marks[node.site.id], self.choices.rerouted
        for source in node.sources:
            if (row_set := measured.row_sets[source]) in rerouted:
                marks[rerouted[row_set]] |= int(Mark.EXCUSED)
            elif source.is_choice and node.from_leaf:
                # An image's position ids are one row of the sample, so its patches have none.
                elsewhere = self._wrong_ids.get(source.site, False)
                errors = np.nan_to_num(evidence.error[source.site.id], nan=elsewhere)
                marks[errors > 0] |= int(Mark.INTEGERS_DIFFER)
        if node.site.is_output and not node.is_router:
            # What a call returns beside a choice may follow from that choice.
            for chooser in filter(None, map(measured.by_site.get, node.site.call.outputs)):
                if chooser.is_choice and measured.row_sets[chooser] in rerouted:
                    marks[rerouted[measured.row_sets[chooser]]] |= int(Mark.EXCUSED)
        if (row_set := measured.row_sets[node]) in self.choices.followers:
            marks[rerouted[row_set]] |= int(Mark.EXCUSED)

    def _mark_sum(
        self,
        evidence: Evidence,
        node: MatchedTensor,
        measured: Measured,
        candidate: Gathered,
        baseline: Gathered,
    ) -> None:
        if remainder := self.sums.remainder(node, measured, candidate, baseline):
            at, is_sum = node.site.id, np.isfinite(remainder[0])
            evidence.own[at, is_sum] = remainder[0][is_sum]
            evidence.floor[at, is_sum] = remainder[1][is_sum]
            marks = evidence.marks[at]
            marks[is_sum] = marks[is_sum] & ~np.uint8(Mark.EXCUSED) | int(Mark.SUM)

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

    def note_offsets(
        self, evidence: Evidence, measured: Measured, candidate: Gathered, baseline: Gathered
    ) -> None:
        """Add up the differences of rows that exceed their prediction, for the explanation."""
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


def _fill_rows(evidence: Evidence, measured: Measured, errors: Matrix) -> None:
    """Give every site the error and sizes of the rows that it holds."""
    distances = measured.distances
    widths = np.array([sum(b.width for b in node.match.blocks) for node in measured.producers])
    ratios = np.log(distances.candidate / distances.baseline) / 2
    sizes = np.sqrt(distances.baseline / widths[:, None])
    peaks = np.maximum(distances.baseline_max, -distances.baseline_min)
    ids, row_sets = [n.site.id for n in measured.row_sets], list(measured.row_sets.values())
    evidence.error[ids] = errors[row_sets]
    evidence.log_ratio[ids] = np.where(np.isfinite(errors), ratios, np.nan)[row_sets]
    evidence.size[ids] = np.where(distances.compared, sizes, np.nan)[row_sets]
    evidence.peak[ids] = np.where(distances.compared, peaks, np.nan)[row_sets]
