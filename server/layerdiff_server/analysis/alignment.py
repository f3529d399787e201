"""One candidate run laid against the baseline, chunk by chunk, as its frames arrive."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from layerdiff_core.frame import Frame
from layerdiff_core.records import TOKEN, TokenFlag
from layerdiff_core.rows import Rows
from layerdiff_server.analysis.attribution import Attribution
from layerdiff_server.analysis.evidence import FAIR_COLUMNS, SAMPLE, Evidence, merged
from layerdiff_server.analysis.gather import Gathered, gather
from layerdiff_server.analysis.graph import Node, build_graph
from layerdiff_server.analysis.logits import divergence
from layerdiff_server.analysis.matching import Match, match_sites
from layerdiff_server.analysis.measure import measure
from layerdiff_server.analysis.names import Names
from layerdiff_server.analysis.options import Options
from layerdiff_server.analysis.pairing import Column, pair_visits
from layerdiff_server.analysis.run_index import RunIndex
from layerdiff_server.analysis.sites import Site
from layerdiff_server.analysis.tile import Tile
from layerdiff_server.analysis.tiling import make_tile
from layerdiff_server.analysis.totals import Totals
from layerdiff_server.analysis.views import Side
from layerdiff_server.analysis.visits import Conditions, Visits

CHUNK_CELLS = 400_000  # sites × columns × ranks held at once
_MOST_COLUMNS = 1024
_MATCH_ATTEMPTS = 3


class Alignment:
    def __init__(
        self, baseline: RunIndex, candidate: RunIndex, module_map: Mapping[str, str | list[str]]
    ) -> None:
        self.baseline, self.candidate = baseline, candidate
        conditions = Conditions(baseline)
        self.baseline_visits = Visits(baseline, conditions)
        self.baseline_visits.add(baseline.passes)
        self.candidate_visits = Visits(candidate, conditions)
        self._module_map = module_map
        self.names = Names(baseline.table, candidate.table, module_map)
        self.nodes: list[Node] = []
        self.totals = Totals()
        self.attribution = Attribution()
        self.compared: set[int] = set()  # token names
        self.beyond_first_token = False
        self.output_module: str | None = None
        self._matches: dict[Site, Match] = {}
        self._attempts: dict[Site, int] = {}
        self._evidence: list[Evidence] = []

    def advance(self, watch: Callable[[Frame], None] | None = None) -> Iterator[list[Column]]:
        """Chunks of the columns that are new. Pass each to `compare`."""
        known = len(self.candidate.table.calls)
        visits = self.candidate_visits.add(self.candidate.scan(watch))
        if len(self.candidate.table.calls) > known:
            self.names = Names(self.baseline.table, self.candidate.table, self._module_map)
        columns = pair_visits(visits, self.baseline_visits, self.names.roots)
        cells = max(
            len(run.table.sites) * len(run.ranks) for run in (self.baseline, self.candidate)
        )
        size = min(max(CHUNK_CELLS // max(cells, 1), 8), _MOST_COLUMNS)
        return (columns[start : start + size] for start in range(0, len(columns), size))

    def gather(self, columns: list[Column]) -> tuple[Gathered, Gathered]:
        """The candidate's rows and the baseline's, with any sites that are new matched."""
        ours = gather(self.candidate, [column.candidate for column in columns])
        theirs = gather(self.baseline, [column.baseline for column in columns])
        candidate = Side(ours)
        waiting = [
            site
            for site in self.candidate.table.sites
            if site not in self._matches
            and self._attempts.get(site, 0) < _MATCH_ATTEMPTS
            and candidate.lanes(site)
        ]
        if waiting:
            options = Options(self.names, self.baseline.table, self.candidate.table)
            found = match_sites(waiting, options, candidate, Side(theirs))
            for site in waiting:
                if not any(option.certain for option in options.of(site)):
                    self._attempts[site] = self._attempts.get(site, 0) + 1
            if found:
                self._matches |= found
                self.nodes = build_graph(self._matches, self.names, self.baseline, self.candidate)
        return ours, theirs

    def compare(self, columns: list[Column]) -> Tile | None:
        ours, theirs = self.gather(columns)
        if not self.nodes:
            return None
        tokens = np.array([column.candidate[0].token for column in columns], TOKEN)
        measured = measure(self.nodes, ours, theirs)
        self.attribution.drop_shifted_positions(measured, tokens, ours, theirs)
        sample = _sample(columns, tokens)
        evidence = self.attribution.weigh(
            len(self.candidate.table.sites), sample, measured, ours, theirs
        )
        self._evidence.append(evidence)
        if sum(len(part.columns) for part in self._evidence) > 3 * FAIR_COLUMNS:
            self._evidence = [merged(self._evidence)]

        divergences = {
            node: found
            for node in self.nodes
            if node.site.main and (node.site.spec.logits or node.is_router)
            if (found := divergence(node, ours, theirs))
        }
        self.totals.add(measured, divergences)
        output = next((node for node in divergences if node.site.spec.logits), None)
        if output:
            self.output_module = output.site.call.label

        outputs = [unit for node, unit in measured.units.items() if node.site.is_output]
        seen = np.asarray(measured.distances.compared[outputs].any(axis=0))
        self.compared.update(
            c.candidate[0].name for c, used in zip(columns, seen, strict=True) if used
        )
        self.beyond_first_token |= bool(
            (seen & ((tokens["position"] > 0) | ~sample["causal"])).any()
        )
        tile = make_tile(
            columns, tokens, measured, evidence, divergences[output] if output else None
        )
        return tile if tile.modules else None

    @property
    def evidence(self) -> Evidence:
        if len(self._evidence) > 1:
            self._evidence = [merged(self._evidence)]
        sites = len(self.candidate.table.sites)
        return self._evidence[0] if self._evidence else Evidence.blank(sites, np.zeros(0, SAMPLE))


def _sample(columns: list[Column], tokens: Rows) -> Rows:
    sample = np.zeros(len(columns), SAMPLE)
    sample["name"] = [column.candidate[0].name for column in columns]
    sample["position"], sample["fair"] = tokens["position"], True
    passes = [(c.candidate[0].ref.frame, c.candidate[0].ref.index) for c in columns]
    sample["request"] = [
        hash(key) % (1 << 63) for key in zip(passes, tokens["sequence"].tolist(), strict=True)
    ]
    sample["step"] = [column.candidate[0].ref.step for column in columns]
    sample["decode"] = (tokens["flags"] & int(TokenFlag.DECODE)) != 0
    sample["causal"] = (tokens["flags"] & int(TokenFlag.BIDIRECTIONAL | TokenFlag.ANONYMOUS)) == 0
    return sample
