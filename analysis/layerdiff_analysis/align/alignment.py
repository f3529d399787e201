"""One candidate run laid against the baseline, chunk by chunk, as its frames arrive."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from layerdiff_analysis import threads
from layerdiff_analysis.align.causality import is_causal, rename_as_causal
from layerdiff_analysis.align.gather import Gathered, Pool, gather
from layerdiff_analysis.align.graph import MatchedTensor, build_graph
from layerdiff_analysis.align.hypotheses import Hypotheses
from layerdiff_analysis.align.inferred_names import infer_names
from layerdiff_analysis.align.matching import Match, match_sites
from layerdiff_analysis.align.module_names import ModuleNames
from layerdiff_analysis.align.occurrences import Conditions, Occurrences
from layerdiff_analysis.align.pairing import TokenPair, TokenPairs, pair_occurrences
from layerdiff_analysis.align.renamed_blocks import moved_modules, renamed_blocks
from layerdiff_analysis.align.reordered import mark_reordered
from layerdiff_analysis.align.views import Side
from layerdiff_analysis.grouping import run_starts
from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_analysis.read.sites import CallInfo, TensorSite
from layerdiff_core.format.frame import FrameKey

CHUNK_CELLS = 400_000  # sites × token pairs × ranks held at once
_MOST_TOKEN_PAIRS = 1024
_MATCH_ATTEMPTS = 3


class Alignment:
    def __init__(
        self, baseline: RunIndex, candidate: RunIndex, module_map: Mapping[str, str | list[str]]
    ) -> None:
        self.baseline, self.candidate = baseline, candidate
        self._conditions = conditions = Conditions(baseline)
        self._baseline_is_causal = is_causal(baseline.passes)
        self.baseline_occurrences = Occurrences(baseline, conditions)
        self.baseline_occurrences.add(baseline.passes)
        self.candidate_occurrences = Occurrences(candidate, conditions)
        self._module_map = module_map
        self._pools = Pool(), Pool()
        self.names = ModuleNames(baseline, candidate, module_map)
        self.nodes: list[MatchedTensor] = []
        self._matches: dict[TensorSite, Match] = {}
        self._attempts: dict[TensorSite, int] = {}
        self.inferred: dict[CallInfo, CallInfo] | None = None

    @property
    def grafted(self) -> frozenset[str]:
        """The keys of the sites whose tensors `isolate` replaced once they were recorded."""
        return frozenset(self.candidate.grafting.sites if self.candidate.grafting else ())

    def advance(self) -> tuple[TokenPairs, list[range]]:
        """The token pairs that are new, and their numbers in chunks of bounded size."""
        token_pairs = self._new_pairs()
        cells = max(
            len(run.table.sites) * len(run.ranks) for run in (self.baseline, self.candidate)
        )
        size = min(max(CHUNK_CELLS // max(cells, 1), 8), _MOST_TOKEN_PAIRS)
        refs = self.candidate_occurrences.refs
        frames: dict[FrameKey, int] = {}
        of_ref = np.array([frames.setdefault(ref.frame, len(frames)) for ref in refs], np.intp)
        frame_of_pair = of_ref[self.candidate_occurrences.table["ref"][token_pairs.firsts]]
        return token_pairs, _chunks(run_starts(frame_of_pair).tolist(), size)

    def gather(
        self, token_pairs: list[TokenPair], following: Sequence[TokenPair] = ()
    ) -> tuple[Gathered, Gathered]:
        """The candidate's rows and the baseline's, with any sites that are new matched.

        They hold until the next call. The frames of the `following` pairs are read meanwhile.
        """
        sides = [
            partial(gather, self.candidate, [p.candidate for p in token_pairs], self._pools[0]),
            partial(gather, self.baseline, [p.baseline for p in token_pairs], self._pools[1]),
        ]
        is_audit = self.candidate is self.baseline  # one run serves one thread at a time
        ours, theirs = [side() for side in sides] if is_audit else threads.run_all(sides)
        self._read_ahead(following)
        if self.inferred is None:
            self.inferred = infer_names(self.names, self.baseline, self.candidate, theirs, ours)
            self.inferred = self.inferred or (
                renamed_blocks(self.names, self.candidate)
                | moved_modules(self.names, self.baseline, self.candidate)
            )
            self.names.adopt(self.inferred)
        candidate = Side(ours)
        waiting = [
            site
            for site in self.candidate.table.sites
            if site not in self._matches
            and self._attempts.get(site, 0) < _MATCH_ATTEMPTS
            and candidate.rank_slots(site)
        ]
        if waiting:
            hypotheses = Hypotheses(self.names, self.baseline.table, self.candidate.table)
            found = match_sites(waiting, hypotheses, candidate, Side(theirs))
            for site in waiting:
                if not any(hypothesis.certain for hypothesis in hypotheses.of(site)):
                    self._attempts[site] = self._attempts.get(site, 0) + 1
            if found:
                self._matches |= found
                mark_reordered(self._matches, ours, theirs, self.grafted)
                self.nodes = build_graph(self._matches, self.names, self.baseline, self.candidate)
        return ours, theirs

    def release(self) -> None:
        """Free the frames and the rows."""
        self._pools = Pool(), Pool()
        self.baseline.frames.clear()
        self.candidate.frames.clear()

    def _read_ahead(self, token_pairs: Sequence[TokenPair]) -> None:
        wanted: dict[RunIndex, set[FrameKey]] = {}
        for pair in token_pairs:
            for run, side in ((self.candidate, pair.candidate), (self.baseline, pair.baseline)):
                wanted.setdefault(run, set()).update(r.frame for o in side for r, _ in o.parts)
        for run, keys in wanted.items():
            run.frames.read_ahead(sorted(keys))

    def _new_pairs(self) -> TokenPairs:
        known = len(self.candidate.table.calls)
        ours = self.candidate_occurrences
        numbers = ours.add(self._agreed(self.candidate.scan()))
        if len(self.candidate.table.calls) > known:
            self.names = ModuleNames(self.baseline, self.candidate, self._module_map)
            self.candidate.table.relabel(self.names.paired_roots[0])
            self.baseline.table.relabel(self.names.paired_roots[1])
            self.names.adopt(self.inferred or {})
        if (grafting := self.candidate.grafting) is not None:
            numbers = numbers[np.isin(ours.names(numbers), np.array(grafting.tokens, np.uint64))]
        return pair_occurrences(ours, numbers, self.baseline_occurrences, self.names)

    def _agreed(self, passes: list[PassRef]) -> list[PassRef]:
        """The candidate's new passes, with both runs' tokens named in one way."""
        kinds = self._baseline_is_causal, is_causal(passes)
        if kinds == (True, False):
            rename_as_causal(passes)
        elif kinds == (False, True) and len(passes) == len(self.candidate.passes):
            rename_as_causal(self.baseline.passes)
            self._baseline_is_causal = True
            self.baseline_occurrences = Occurrences(self.baseline, self._conditions)
            self.baseline_occurrences.add(self.baseline.passes)
        return passes


def _chunks(frames: list[int], size: int) -> list[range]:
    """Cut where frames end, so that a large one can go before the next is read."""
    cuts = [0]
    for start, stop in pairwise(frames):
        if stop - cuts[-1] > size:
            if start - cuts[-1] > size // 2:  # sites are matched badly on a few tokens
                cuts.append(start)
            first, count = cuts[-1], stop - cuts[-1]
            pieces = math.ceil(count / size)
            cuts += [first + count * n // pieces for n in range(1, pieces)]
    return [range(*span) for span in pairwise([*cuts, frames[-1]]) if span[0] < span[1]]
