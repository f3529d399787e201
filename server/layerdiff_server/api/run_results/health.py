"""A run's health, kept up to date by reading only the frames that are new."""

import threading
from contextlib import suppress

from layerdiff_analysis.read.mishaps import Mishaps
from layerdiff_analysis.verdict.health import health_reasons
from layerdiff_core.format.codec import OpenFrame
from layerdiff_core.format.frame import Frame, FrameKey
from layerdiff_core.models.report import HealthFinding
from layerdiff_core.models.verdict import Reason
from layerdiff_core.rows import STATISTICS
from layerdiff_server.errors import SupersededError
from layerdiff_server.store.runs.runs import RunRecord
from layerdiff_server.store.runs.selection import SelectedRun
from layerdiff_server.store.runs.window import Window
from layerdiff_server.store.store import Store


class HealthWatch:
    def __init__(self, store: Store, window: Window) -> None:
        # Imported here so that commands that need no analysis start sooner.
        from layerdiff_analysis.health.scan import HealthScan

        self._store, self._window = store, window
        self._scan, self._end = HealthScan(), 0
        self._read: set[FrameKey] = set()  # beyond `_end`, in case an outage cuts a read short
        self._mishaps, self._passes = Mishaps(), 0  # the passes that have rows
        self._lock = threading.Lock()

    def judged(
        self, run: RunRecord, checks: dict[str, int]
    ) -> tuple[list[HealthFinding], list[Reason]]:
        """`checks` counts the calls of in-process checks by status."""
        with self._lock:
            source = SelectedRun(self._store, run, self._window, range(self._end, run.end))
            for key in source.chosen_keys():
                if key not in self._read:
                    with suppress(SupersededError):  # it has just been trimmed
                        self._add(OpenFrame(source.read_frame(key)).with_rows(STATISTICS))
                    self._read.add(key)
            self._end, self._read = max(self._end, run.end), set()
            findings = self._scan.findings()
            return findings, list(health_reasons(findings, self._mishaps, self._passes, checks))

    def _add(self, frame: Frame) -> None:
        self._scan.add(frame)
        self._mishaps.add(frame)
        self._passes += sum(bool(len(item.rows)) for item in frame.passes)
