"""A run's health, kept up to date by reading only the frames that are new."""

import threading
from contextlib import suppress
from functools import lru_cache

from layerdiff_core.codec import decode_frame
from layerdiff_core.frame import FrameKey
from layerdiff_core.report import HealthFinding
from layerdiff_server.errors import SupersededError
from layerdiff_server.store.runs import RunRecord
from layerdiff_server.store.selection import SelectedRun
from layerdiff_server.store.store import Store
from layerdiff_server.store.window import Window

_RUNS_KEPT = 64


class Health:
    def __init__(self, store: Store) -> None:
        self._scan = lru_cache(_RUNS_KEPT)(lambda run_pk, window: _Scan(store, window))

    def findings(self, run: RunRecord, window: Window) -> list[HealthFinding]:
        return self._scan(run.pk, window).findings(run)


class _Scan:
    def __init__(self, store: Store, window: Window) -> None:
        # Imported here so that commands that need no analysis start sooner.
        from layerdiff_server.analysis.health.scan import HealthScan

        self._store, self._window = store, window
        self._scan, self._end = HealthScan(), 0
        self._read: set[FrameKey] = set()  # beyond `_end`, in case an outage cuts a read short
        self._lock = threading.Lock()

    def findings(self, run: RunRecord) -> list[HealthFinding]:
        with self._lock:
            source = SelectedRun(self._store, run, self._window, range(self._end, run.end))
            for key in source.chosen_keys():
                if key not in self._read:
                    with suppress(SupersededError):  # it has just been trimmed
                        self._scan.add(decode_frame(source.read_frame(key)))
                    self._read.add(key)
            self._end, self._read = max(self._end, run.end), set()
            return self._scan.findings()
