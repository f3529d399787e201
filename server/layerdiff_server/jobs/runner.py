"""Carrying out one leased comparison."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cachetools import TTLCache

from layerdiff_core.errors import LayerdiffError
from layerdiff_server.errors import SupersededError, UnavailableError
from layerdiff_server.jobs import stretches
from layerdiff_server.jobs.announcer import announce_if_standing
from layerdiff_server.jobs.audits import note_findings, with_stored
from layerdiff_server.jobs.loop import log
from layerdiff_server.metrics import Metrics
from layerdiff_server.store.comparisons import outcomes, queue
from layerdiff_server.store.comparisons.queue import Lease, LeaseLostError
from layerdiff_server.store.runs.listing import describe_run, moment
from layerdiff_server.store.store import Store

_KEPT_COMPARISONS = 16
_KEPT_SECONDS = 120
_HEARTBEAT_SECONDS = 0.5
_RETRY_SECONDS = 2.0
_SHORTEST_PAUSE = 0.5


class Runner:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._kept: TTLCache[int, stretches.Progress] = TTLCache(_KEPT_COMPARISONS, _KEPT_SECONDS)
        self._lock = threading.Lock()
        self.is_stopping = False

    def run(self, lease: Lease) -> None:
        """Store the report, or why there is none. After an outage the job stays queued."""
        try:
            with self._heartbeat(lease) as report_progress:
                self._compare(lease, report_progress)
        except (LeaseLostError, SupersededError):  # superseded: retention trimmed a frame
            queue.release(self._store, lease, 0)
        except UnavailableError:
            with suppress(UnavailableError):  # then the lease runs out by itself
                queue.release(self._store, lease, _RETRY_SECONDS)
            raise
        except Exception as error:
            self._fail(lease, error)

    def stop(self) -> None:
        """Have running jobs hand their leases back."""
        self.is_stopping = True

    def warm_keys(self) -> list[int]:
        with self._lock:
            return list(self._kept)

    def forget_idle(self) -> None:
        with self._lock:
            self._kept.expire()

    def _compare(self, lease: Lease, report_progress: Callable[[float], None]) -> None:
        store, started = self._store, time.monotonic()
        # A result made in stretches is enough, unless a caller waits for the whole run's.
        pairing, row = lease.pairing, lease.row
        is_done = pairing.is_satisfied_by if row.due_at == 0 else pairing.is_answered_by
        if is_done(row) and row.error is None:
            with store.db.write() as connection:
                queue.finish(store, connection, lease, 0)
            return
        progress, report = stretches.compare(store, lease, self._resumed(lease), report_progress)
        seconds = time.monotonic() - started
        is_live = describe_run(store, lease.pairing.candidate).state == "live"
        with store.db.write() as connection:
            # Pause the job as long as it took, so that a growing run cannot take a whole worker.
            pause = max(seconds, _SHORTEST_PAUSE)
            own = report
            if pairing.options.audit:
                report = with_stored(connection, pairing, own)
            stretches.note_stretch(store, connection, lease, progress)
            running = stretches.relied_on(progress, report)
            queue.renew(store, connection, lease, running=running, warm=is_live)
            outcomes.save_report(store, connection, lease, progress.tiles, report, pause)
            if report.verdict == "regression":
                announce_if_standing(store, connection, pairing)
            if pairing.options.audit == "copies":
                ends = {k: moment(v) for k, v in vars(pairing.window).items() if v is not None}
                note_findings(store, connection, pairing.candidate, "copies", own, **ends)
        self._metrics.comparisons.labels(report.verdict).observe(seconds)
        if is_live:
            with self._lock:
                self._kept[lease.row.pk] = progress

    def _resumed(self, lease: Lease) -> stretches.Progress | None:
        with self._lock:
            kept = self._kept.pop(lease.row.pk, None)
        stored = (lease.row.generation, lease.row.tile_count)
        if kept and (kept.tiles.generation, kept.tiles.count) == stored:
            return kept if kept.comparison.is_current() else None
        return None  # another worker has had the job in between

    def _fail(self, lease: Lease, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, LayerdiffError):
            log.error("Comparing run %s failed.", lease.pairing.candidate.id, exc_info=error)
            message = (
                f"{type(error).__name__}: {error}. This is a bug in layerdiff; please report it."
            )
        self._metrics.comparison_failures.inc()
        with suppress(LeaseLostError):
            outcomes.save_failure(self._store, lease, message, _RETRY_SECONDS)

    @contextmanager
    def _heartbeat(self, lease: Lease) -> Iterator[Callable[[float], None]]:
        """Renew the lease from another thread, since one step of the work may outlast it."""
        done, lost = threading.Event(), threading.Event()
        fraction = 0.0

        def report_progress(value: float) -> None:
            nonlocal fraction
            fraction = float(value)
            if lost.is_set() or self.is_stopping:
                raise LeaseLostError

        def beat() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                try:
                    with suppress(UnavailableError), self._store.db.write() as connection:
                        queue.renew(self._store, connection, lease, progress=fraction)
                except LeaseLostError:
                    return lost.set()
            return None

        threading.Thread(target=beat, name="layerdiff-heartbeat", daemon=True).start()
        try:
            yield report_progress
        finally:
            done.set()
