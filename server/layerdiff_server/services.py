"""The long-lived parts of one server or worker process, and their background threads."""

import threading
import time
from functools import lru_cache

from layerdiff_core.models.api import Retention
from layerdiff_server.api.run_results.health import HealthWatch
from layerdiff_server.jobs import announcer, scheduler
from layerdiff_server.jobs.comparer import Comparer
from layerdiff_server.jobs.intake import Intake
from layerdiff_server.jobs.loop import Loop, log
from layerdiff_server.jobs.runner import Runner
from layerdiff_server.metrics import Metrics
from layerdiff_server.store.comparisons import queue
from layerdiff_server.store.retention import retention
from layerdiff_server.store.runs import nonfinite
from layerdiff_server.store.store import Store

_POLL_SECONDS = 0.25
_HOUSEKEEPING_SECONDS = 60
_DAY_SECONDS = 86_400
_STOP_SECONDS = 5
_HEALTH_WATCHES = 64


class Services:
    def __init__(self, store: Store, *, on_demand: bool = False) -> None:
        """`on_demand` suits a command: with no worker about, what is asked for is done then."""
        self.store, self.on_demand = store, on_demand
        self.metrics = Metrics()
        self.intake = Intake(store, self.metrics)
        self._runner = Runner(store, self.metrics)
        self.comparer = Comparer(store, self._runner, self._job_requested)
        self.health = lru_cache(_HEALTH_WATCHES)(lambda run_pk, window: HealthWatch(store, window))
        self._started_at = time.monotonic()
        # Jobs that someone is watching have a thread to themselves.
        self._urgent = Loop("urgent", self._run_urgent_job, _POLL_SECONDS)
        self._requested: set[int] = set()
        self._started: list[Loop] = []
        self._lock = threading.Lock()

    def start_intake(self) -> None:
        self._start(Loop("intake", self.intake.take_in, _POLL_SECONDS))

    def start_worker(self, policy: Retention | None = None) -> None:
        self._start(self._urgent)
        self._start(Loop("scheduler", lambda: scheduler.schedule(self.store), _POLL_SECONDS))
        self._start(Loop("comparer", self._run_job, _POLL_SECONDS))
        self._start(Loop("webhook", lambda: announcer.deliver_next(self.store), 1))
        self._start(Loop("screening", lambda: nonfinite.screen_next(self.store), _DAY_SECONDS))
        self._start(Loop("housekeeping", lambda: self._keep_house(policy), _HOUSEKEEPING_SECONDS))

    def catch_up(self) -> None:
        """Do in this thread all the comparing that a worker would have done by now."""
        scheduler.find_forgotten(self.store)
        while scheduler.schedule(self.store, debounce=0) or self._run_job():
            pass

    def close(self) -> None:
        self._runner.stop()
        for loop in self._started:
            loop.stop()
        for loop in self._started:
            loop.join(_STOP_SECONDS)
        self.store.close()

    def _start(self, loop: Loop) -> None:
        with self._lock:
            if loop not in self._started:
                self._started.append(loop)
                loop.start()

    def _job_requested(self, pk: int) -> None:
        if self.on_demand:
            self._requested.add(pk)
            self._start(self._urgent)
        self._urgent.wake()

    def _run_urgent_job(self) -> bool:
        if self.on_demand:  # a command does its own jobs only
            return any(map(self._run_job, list(self._requested)))
        return self._run_job(urgent_only=True)

    def _run_job(self, pk: int | None = None, urgent_only: bool = False) -> bool:
        warm = None if self.on_demand else self._runner.warm_keys()
        if lease := queue.claim(self.store, pk, urgent_only=urgent_only, warm_here=warm):
            self._runner.run(lease)
        return lease is not None

    def _keep_house(self, policy: Retention | None) -> None:
        self._runner.forget_idle()
        scheduler.find_forgotten(self.store)
        if policy:
            just_started = time.monotonic() - self._started_at < retention.SILENCE_SECONDS
            pruned = retention.prune(self.store, policy, just_started=just_started)
            if pruned.bytes_freed:
                counts = len(pruned.runs), len(pruned.trimmed), pruned.bytes_freed
                log.info("Retention removed %d runs and trimmed %d (%d bytes).", *counts)
        retention.sweep(self.store)
