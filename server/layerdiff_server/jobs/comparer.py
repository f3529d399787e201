"""Comparisons as callers see them: ask for one, wait for one, or read the last result."""

import re
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from sqlalchemy import Row

from layerdiff_analysis import ANALYSIS_VERSION
from layerdiff_core.models.api import ComparisonJob
from layerdiff_server.errors import (
    ComparisonFailedError,
    ConflictError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from layerdiff_server.jobs.runner import Runner
from layerdiff_server.store.comparisons import queue
from layerdiff_server.store.comparisons.outcomes import StoredComparison
from layerdiff_server.store.comparisons.queue import Pairing
from layerdiff_server.store.db.schema import comparisons
from layerdiff_server.store.store import Store

WAITING_REQUESTS = 64
QUEUED_JOBS = 32  # for each token, in each server

_COMPUTING_REQUESTS = 2  # each may take a gigabyte
_POLL_SECONDS = (0.01, 0.25)  # at first, and at most
_JOB_ID = re.compile(r"([0-9]{1,15})-([0-9]{1,15})")  # the comparison's key, and a ticket


class Comparer:
    def __init__(self, store: Store, runner: Runner, on_request: Callable[[int], None]) -> None:
        """`on_request` is told the key of each comparison that a caller has queued."""
        self._store, self._runner, self._on_request = store, runner, on_request
        self._waiting = threading.Semaphore(WAITING_REQUESTS)
        self._computing = threading.Semaphore(_COMPUTING_REQUESTS)
        self._queued: dict[str | None, set[int]] = {}
        self._queueing = threading.Lock()

    def stored(self, pairing: Pairing) -> StoredComparison | None:
        """The latest result, which may be stale. Nothing is computed."""
        row = queue.find(self._store, pairing.row)
        if row is None or row.verdict is None or row.error is not None:
            return None
        if row.analysis_version != ANALYSIS_VERSION:  # its tiles may have another layout
            return None
        return StoredComparison.of(self._store, row, pairing.is_satisfied_by(row))

    def request(
        self, pairing: Pairing, reader: str | None = None, *, retry_failed: bool = False
    ) -> ComparisonJob:
        """Queue the comparison, unless its outcome is fresh. `reader` is the id of a token."""
        row = queue.find(self._store, pairing.row)
        if row and pairing.is_satisfied_by(row) and not (retry_failed and row.error):
            return _job(row, pairing, row.served)
        with self._queueing:
            own = self._queued[reader] = queue.unfinished(self._store, self._queued.get(reader, ()))
            if len(own) >= QUEUED_JOBS and not (row and row.pk in own):
                raise OverloadedError(
                    f"This token has {QUEUED_JOBS} comparisons in the queue. Wait for one to end."
                )
            pk, ticket = queue.request(self._store, pairing)
            own.add(pk)
        self._on_request(pk)
        return _job(queue.get(self._store, pk), pairing, ticket)

    def wait(self, pairing: Pairing) -> StoredComparison:
        """A result that has seen the pairing's frames. Computed here, unless a worker is at it."""
        if (stored := self.stored(pairing)) and stored.fresh:
            return stored
        if not self._waiting.acquire(blocking=False):
            raise OverloadedError(
                "Too many requests are waiting for comparisons. Try again, or start a job."
            )
        try:
            row = self._served(*queue.request(self._store, pairing))
        finally:
            self._waiting.release()
        return self._result(row, pairing)

    def job(self, job_id: str, project: str | None) -> ComparisonJob:
        return _job(*self._look_up(job_id, project))

    def job_result(self, job_id: str, project: str | None) -> StoredComparison:
        row, pairing, ticket = self._look_up(job_id, project)
        if row.served < ticket or row.verdict is None:
            raise ConflictError(f'Job {job_id} has no report yet. Wait for its state to be "done".')
        return self._result(row, pairing)

    def _served(self, pk: int, ticket: int) -> Row[Any]:
        pause = _POLL_SECONDS[0]
        while (row := queue.get(self._store, pk)).served < ticket:
            if self._runner.is_stopping:
                raise UnavailableError("The server is shutting down. Try again.")
            if row.leased or not self._try_here(pk):
                time.sleep(pause)
                pause = min(pause * 1.2, _POLL_SECONDS[1])
        return row

    def _try_here(self, pk: int) -> bool:
        if not self._computing.acquire(blocking=False):
            return False
        try:
            if lease := queue.claim(self._store, pk):
                self._runner.run(lease)
            return lease is not None
        finally:
            self._computing.release()

    def _result(self, row: Row[Any], pairing: Pairing) -> StoredComparison:
        if row.error is not None:
            raise ComparisonFailedError(f"The comparison failed. {row.error}")
        return StoredComparison.of(self._store, row, pairing.is_satisfied_by(row))

    def _look_up(self, job_id: str, project: str | None) -> tuple[Row[Any], Pairing, int]:
        """A caller tied to a `project` sees a job only if all its runs are in it."""
        match = _JOB_ID.fullmatch(job_id)
        row = match and queue.find(self._store, comparisons.c.pk == int(match[1]))
        if match and row and 0 < int(match[2]) <= row.requested:
            with self._store.db.read() as connection:
                pairing = queue.pairing_of(connection, row)
            runs = filter(None, (pairing.baseline, pairing.candidate, pairing.noise))
            if all(project in (None, run.project) for run in runs):
                return row, pairing, int(match[2])
        raise NotFoundError("There is no such job. Start one with POST /api/v1/comparisons.")


def _job(row: Row[Any], pairing: Pairing, ticket: int) -> ComparisonJob:
    served = row.served >= ticket
    state: Literal["queued", "running", "done", "failed"]
    if served:
        state = "done" if row.error is None else "failed"
    else:
        state = "running" if row.leased else "queued"
    return ComparisonJob(
        id=f"{row.pk}-{ticket}",
        state=state,
        progress=1.0 if served else row.progress * bool(row.leased),
        baseline=pairing.baseline.ref,
        candidate=pairing.candidate.ref,
        verdict=row.verdict if state == "done" else None,
        error=row.error if served else None,
    )
