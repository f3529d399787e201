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
            made = [node.site.id for node in measured.producers]
            evidence.own[made], evidence.rank[made] = errors, measured.rank
            marks = measured.distances.all_zero * np.uint8(Mark.ALL_ZERO)
            marks[measured.replicas_differ] |= int(Mark.REPLICAS_DIFFER)
            evidence.marks[made] = marks
            for node in measured.producers:
                if node.is_choice:
                    self.choices.weigh(evidence, node)
                else:
                    self._mark_choices(evidence, node, measured)
            # Under `isolate` the model adds the baseline's tensors, not the recorded ones.
            if not self.is_grafted:
                for found in self.sums.remainders(measured, candidate, baseline):
                    _mark_sums(evidence, *found)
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
        self,
        evidence: Evidence,
        gains: Matrix,
        measured: Measured,
        candidate: Gathered,
        baseline: Gathered,
    ) -> None:
        """Add up the differences of rows that exceed their prediction, for the explanation."""
        suspicious = (gains > _OFFSET_GAIN) & np.isfinite(evidence.own)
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


def _mark_sums(evidence: Evidence, nodes: list[MatchedTensor], own: Floats, floor: Floats) -> None:
    at, is_sum = [node.site.id for node in nodes], np.isfinite(own)
    marks = evidence.marks[at] & ~np.uint8(Mark.EXCUSED) | int(Mark.SUM)
    for matrix, values in ((evidence.own, own), (evidence.floor, floor), (evidence.marks, marks)):
        matrix[at] = np.where(is_sum, values, matrix[at])


def _fill_rows(evidence: Evidence, measured: Measured, errors: Matrix) -> None:
    """Give every site the error and sizes of the rows that it holds."""
    distances = measured.distances
    widths = np.array([sum(b.width for b in node.match.blocks) for node in measured.producers])
    ratios = np.log(distances.candidate / distances.baseline) / 2
    sizes = np.sqrt(distances.baseline / widths[:, None])
    peaks = np.maximum(distances.baseline_max, -distances.baseline_min)
    ids, row_sets = [n.site.id for n in measured.row_sets], list(measured.row_sets.values())
    evidence.error[ids] = errors[row_sets]
    for matrix, values, is_known in (
        (evidence.log_ratio, ratios, np.isfinite(errors)),
        (evidence.size, sizes, distances.compared),
        (evidence.peak, peaks, distances.compared),
    ):
        narrow = values.astype(np.float32)
        narrow[~is_known] = np.nan
        matrix[ids] = narrow[row_sets]
