"""A candidate run compared with a baseline: tiles as its frames arrive, and the report."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, pairwise

import numpy as np

from layerdiff_analysis import threads
from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.blocks import Flags
from layerdiff_analysis.align.copies import Copies
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.align.occurrences import TokenOccurrence
from layerdiff_analysis.align.pairing import TokenPair
from layerdiff_analysis.blame.attribute.suspects import Suspect
from layerdiff_analysis.blame.evidence import describe_tokens
from layerdiff_analysis.blame.noise import FALSE_ALARM_RATE, NOISE, NoiseModel
from layerdiff_analysis.blame.observe.observer import Observer
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.blame.predict.predictor import Predictor
from layerdiff_analysis.blame.row_log import RowLog
from layerdiff_analysis.blame.sample import EvidenceSample
from layerdiff_analysis.blame.variations import Variations
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.explain.reporting import Terms, write_report
from layerdiff_analysis.explain.tiling import make_tile
from layerdiff_analysis.explain.token_log import TokenLog
from layerdiff_analysis.explain.totals import Totals
from layerdiff_analysis.explain.unused_options import with_unused_options
from layerdiff_analysis.health.scan import HealthScan
from layerdiff_analysis.measure.errors import measure
from layerdiff_analysis.measure.logits import measure_divergences, output_of
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.source import RunSource
from layerdiff_analysis.tile import Tile
from layerdiff_analysis.verdict.comparison import Ending
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_core.records import TOKEN


class _Pipeline:
    """One run against the baseline, chunk by chunk."""

    def __init__(self, alignment: Alignment, model: NoiseModel) -> None:
        self.alignment, self._model = alignment, model
        self.totals = Totals()
        self._observer, self._predictor = Observer(), Predictor(model)
        self._evidence = EvidenceSample()
        self._rows, self._variations, self._tokens = RowLog(alignment), Variations(), TokenLog()

    def advance(self) -> Iterator[tuple[Tile | None, float]]:
        """Compare what is new. Each chunk gives its tile, and the share that is done."""
        pairs, chunks = self.alignment.advance()
        if not len(self._rows.pairs):  # the baseline's tokens may just have been renamed
            self._rows = RowLog(self.alignment)
        listed = chain(map(pairs.listed, chunks), [[]])
        # Another thread adds up each chunk while this one measures the next.
        before: tuple[Future[Tile | None], float] | None = None
        for chunk, (token_pairs, following) in zip(chunks, pairwise(listed), strict=True):
            add_up = self._measure(token_pairs, following)
            done = before and (before[0].result(), before[1])
            before = threads.start(add_up), chunk.stop / len(pairs)
            if done:
                yield done
        if before:
            yield before[0].result(), before[1]

    def _measure(
        self, token_pairs: list[TokenPair], following: list[TokenPair]
    ) -> Callable[[], Tile | None]:
        """Do what needs the rows, and return the rest of the chunk's work."""
        ours, theirs = self.alignment.gather(token_pairs, following)
        nodes = self.alignment.nodes
        if not nodes:
            return lambda: None
        tokens = np.array([token_pair.candidate[0].token for token_pair in token_pairs], TOKEN)
        described = describe_tokens(token_pairs, tokens, self.totals.tokens)

        measured = measure(nodes, ours, theirs)
        divergences = measure_divergences(nodes, ours, theirs)

        self._predictor.grafted = self.alignment.grafted
        self._observer.is_grafted = bool(self.alignment.grafted)
        self._observer.drop_shifted_positions(measured, tokens, ours, theirs)
        evidence = self._observer.observe(self._site_count, described, measured, ours, theirs)
        self._predictor.predict(evidence, measured.row_sets, measured.producers)
        gains = evidence.gains()
        self._observer.note_offsets(evidence, gains, measured, ours, theirs)
        self.totals.add_tokens(measured, described)

        def add_up() -> Tile | None:
            self._rows.add(token_pairs, evidence, gains)
            self._tokens.add(tokens, measured, evidence)
            self._evidence.add(evidence, gains)
            if isinstance(self.alignment, Copies):
                self._variations.add(token_pairs, measured)
            self.totals.add(measured, divergences)
            output = output_of(divergences)
            divergence = divergences[output] if output else None
            tile = make_tile(token_pairs, tokens, measured, evidence, divergence)
            return tile if tile.modules else None

        return add_up

    def result(self) -> Compared:
        evidence = self._evidence.merged(self._site_count)
        return Compared(
            self.alignment,
            evidence,
            self.totals,
            self._observer,
            self._rows,
            self._variations,
            self._model,
            self._tokens,
        )

    @property
    def _site_count(self) -> int:
        return len(self.alignment.candidate.table.sites)


class Comparison:
    """Keep it to compare a growing run incrementally, for as long as `is_current()` holds."""

    def __init__(
        self,
        baseline: RunSource,
        candidate: RunSource,
        noise: RunSource | None = None,
        options: CompareOptions | None = None,
        passed: Sequence[Report] = (),
        false_alarm_rate: float = FALSE_ALARM_RATE,
        model: NoiseModel = NOISE,
    ) -> None:
        """`passed` holds reports of other runs against this baseline, for an automatic floor."""
        self._passed, self._false_alarm_rate = passed, false_alarm_rate
        self.faults: dict[str, MatchedTensor] = {}  # where each culprit of the last report errs
        self._model = model
        self._options = options or CompareOptions()
        self._health = HealthScan()
        self._baseline, self._candidate = RunIndex(baseline), RunIndex(candidate, self._health.add)
        self._noise_run = RunIndex(noise) if noise else None
        self._pipeline: _Pipeline | None = None
        self._suspects: list[Suspect] = []
        self._noise: Compared | None = None

    def advance(self, progress: Callable[[float], None] | None = None) -> Iterator[Tile]:
        """Compare the candidate's frames that have not been seen yet."""
        for tile, done in self._started().advance():
            if tile:
                yield tile
            if progress:
                progress(done)
        self._candidate.catch_up()
        self.alignment.release()

    def finish(self, ending: Ending = "unknown") -> Report:
        """Compare all that has arrived and give the report, for a caller that wants no tiles."""
        for _ in self.advance():
            pass
        return self.report(ending)

    def is_current(self) -> bool:
        """Whether `advance` can go on from here. If not, make a new comparison."""
        if self._pipeline is None:
            return True
        others = [] if self._options.audit else filter(None, (self._baseline, self._noise_run))
        if any(run.new_keys() for run in others):
            return False
        arrived = self._candidate.new_keys()
        if not arrived or self._options.audit:  # new copies can change a vote
            return not arrived
        # A token's rows may be spread over ranks or, for bare dumps, over frames.
        spread = any(stream.world_size > 1 for stream in self._candidate.streams.values())
        spread |= len(self._candidate.ranks) > 1 or any(not r.root for r in self._candidate.passes)
        late = any(
            k.stream == s and k.seq < seq for k in arrived[:1] for s, seq in self._candidate.scanned
        )
        return not (spread or late or not self._pipeline.totals.tokens)

    def report(self, ending: Ending = "unknown") -> Report:
        """`ending` is what the caller knows of the candidate's `open_streams`."""
        compared = self._started().result()
        self._candidate.catch_up()
        terms = Terms(self._options, self._noise, self._passed, self._false_alarm_rate, ending)
        report, blame = write_report(compared, self._health, terms)
        self._suspects = blame.suspects_found
        self.faults = {suspect.call.label: suspect.fault.node for suspect in blame.suspects_found}
        report = with_unused_options(report, self._started().alignment, self._options)
        self.alignment.release()
        return report

    @property
    def alignment(self) -> Alignment:
        return self._started().alignment

    def compared_rows(self) -> list[TokenOccurrence]:
        """Each copy of a token in the candidate that was compared."""
        return self.alignment.candidate_occurrences.listed(
            self._started().result().rows.pairs.firsts
        )

    def judged_rows(self, module: str) -> tuple[list[TokenOccurrence], Flags]:
        """The rows on which a culprit of the last report is right or wrong, and which are wrong."""
        compared = self._started().result()
        suspect = next((each for each in self._suspects if each.call.label == module), None)
        if suspect is None:
            return [], np.zeros(0, bool)
        numbers, is_wrong = compared.rows.sorted_out(suspect.fault, compared.evidence)
        return self.alignment.candidate_occurrences.listed(
            compared.rows.pairs.firsts[numbers]
        ), is_wrong

    def expected(self) -> Expected:
        """Each row's error beside its prediction, for calibrating the model of noise."""
        compared = self._started().result()
        return Expected(compared.alignment.nodes, compared.evidence, self._model)

    def _started(self) -> _Pipeline:
        if self._pipeline is None and self._options.audit:
            self._pipeline = _Pipeline(Copies(self._candidate), self._model)
        if self._pipeline is None:
            self._baseline.scan()
            module_map = self._options.module_map
            if self._noise_run:
                noise = _Pipeline(
                    Alignment(self._baseline, self._noise_run, module_map), self._model
                )
                for _ in noise.advance():
                    pass
                self._noise = noise.result()
                noise.alignment.release()
            self._pipeline = _Pipeline(
                Alignment(self._baseline, self._candidate, module_map), self._model
            )
        return self._pipeline
