"""One candidate run laid against the baseline, chunk by chunk, as its frames arrive."""

from collections.abc import Iterator, Mapping

from layerdiff_analysis.align.causality import is_causal, rename_as_causal
from layerdiff_analysis.align.gather import Gathered, gather
from layerdiff_analysis.align.graph import MatchedTensor, build_graph
from layerdiff_analysis.align.hypotheses import Hypotheses
from layerdiff_analysis.align.inferred_names import infer_names
from layerdiff_analysis.align.matching import Match, match_sites
from layerdiff_analysis.align.module_names import ModuleNames
from layerdiff_analysis.align.occurrences import Conditions, Occurrences
from layerdiff_analysis.align.pairing import TokenPair, pair_occurrences
from layerdiff_analysis.align.renamed_blocks import moved_modules, renamed_blocks
from layerdiff_analysis.align.reordered import mark_reordered
from layerdiff_analysis.align.views import Side
from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_analysis.read.sites import CallInfo, TensorSite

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
        self.names = ModuleNames(baseline, candidate, module_map)
        self.nodes: list[MatchedTensor] = []
        self._matches: dict[TensorSite, Match] = {}
        self._attempts: dict[TensorSite, int] = {}
        self.inferred: dict[CallInfo, CallInfo] | None = None

    @property
    def grafted(self) -> frozenset[str]:
        """The keys of the sites whose tensors `isolate` replaced once they were recorded."""
        return frozenset(self.candidate.grafting.sites if self.candidate.grafting else ())

    def advance(self) -> Iterator[list[TokenPair]]:
        """The token pairs that are new, in chunks of bounded size."""
        token_pairs = self._new_pairs()
        cells = max(
            len(run.table.sites) * len(run.ranks) for run in (self.baseline, self.candidate)
        )
        size = min(max(CHUNK_CELLS // max(cells, 1), 8), _MOST_TOKEN_PAIRS)
        return (token_pairs[start : start + size] for start in range(0, len(token_pairs), size))

    def gather(self, token_pairs: list[TokenPair]) -> tuple[Gathered, Gathered]:
        """The candidate's rows and the baseline's, with any sites that are new matched."""
        ours = gather(self.candidate, [token_pair.candidate for token_pair in token_pairs])
        theirs = gather(self.baseline, [token_pair.baseline for token_pair in token_pairs])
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

    def _new_pairs(self) -> list[TokenPair]:
        known = len(self.candidate.table.calls)
        occurrences = self.candidate_occurrences.add(self._agreed(self.candidate.scan()))
        if len(self.candidate.table.calls) > known:
            self.names = ModuleNames(self.baseline, self.candidate, self._module_map)
            self.candidate.table.relabel(self.names.paired_roots[0])
            self.baseline.table.relabel(self.names.paired_roots[1])
            self.names.adopt(self.inferred or {})
        if (grafting := self.candidate.grafting) is not None:
            grafted = set(grafting.tokens)
            occurrences = [each for each in occurrences if int(each.token["name"]) in grafted]
        return pair_occurrences(occurrences, self.baseline_occurrences, self.names)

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
