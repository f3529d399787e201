"""A candidate run compared with a baseline: tiles as its frames arrive, and the report."""

from collections.abc import Callable, Iterator

from layerdiff_core.report import CompareOptions, Report
from layerdiff_server.analysis.alignment import Alignment
from layerdiff_server.analysis.health import HealthScan
from layerdiff_server.analysis.limits import UserLimits
from layerdiff_server.analysis.reporting import write_report
from layerdiff_server.analysis.run_index import RunIndex
from layerdiff_server.analysis.source import RunSource
from layerdiff_server.analysis.tile import Tile


class Comparison:
    """Keep it to compare a growing run incrementally, for as long as `is_current()` holds."""

    def __init__(
        self,
        baseline: RunSource,
        candidate: RunSource,
        noise: RunSource | None = None,
        options: CompareOptions | None = None,
    ) -> None:
        self._options = options or CompareOptions()
        self._limits = UserLimits(self._options.limits)
        self._baseline, self._candidate = RunIndex(baseline), RunIndex(candidate)
        self._noise_run = RunIndex(noise) if noise else None
        self._health = HealthScan()
        self._alignment: Alignment | None = None
        self._noise: Alignment | None = None

    def advance(self, progress: Callable[[float], None] | None = None) -> Iterator[Tile]:
        """Compare the candidate's frames that have not been seen yet."""
        alignment = self.alignment
        chunks = list(alignment.advance(self._health.add))
        for number, columns in enumerate(chunks):
            if tile := alignment.compare(columns):
                yield tile
            if progress:
                progress((number + 1) / len(chunks))
        self._baseline.release()
        self._candidate.release()

    def is_current(self) -> bool:
        """Whether `advance` can go on from here. If not, make a new comparison."""
        if self._alignment is None:
            return True
        if self._baseline.new_keys() or (self._noise_run and self._noise_run.new_keys()):
            return False
        arrived = self._candidate.new_keys()
        if not arrived:
            return True
        # A token's rows may be spread over ranks or, for bare dumps, over frames.
        spread = any(stream.world_size > 1 for stream in self._candidate.streams.values())
        spread |= len(self._candidate.ranks) > 1 or any(not r.root for r in self._candidate.passes)
        late = any(
            k.stream == s and k.seq < seq for k in arrived[:1] for s, seq in self._candidate.scanned
        )
        return not (spread or late or not self._alignment.compared)

    def report(self) -> Report:
        report = write_report(
            self.alignment, self._noise, self._health, self._options, self._limits
        )
        self._baseline.release()
        self._candidate.release()
        return report

    @property
    def alignment(self) -> Alignment:
        if self._alignment is None:
            self._baseline.scan()
            if self._noise_run:
                self._noise = Alignment(self._baseline, self._noise_run, self._options.module_map)
                for columns in self._noise.advance():
                    self._noise.compare(columns)
                self._noise_run.release()
            self._alignment = Alignment(self._baseline, self._candidate, self._options.module_map)
        return self._alignment
