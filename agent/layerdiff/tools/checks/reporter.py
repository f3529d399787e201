"""Results on their way to the run: news at once, since workers get killed, and repeats in sums."""

import atexit
import os
import threading
import time

from layerdiff.capture.stream import background, writer
from layerdiff.tools.checks.results import CheckResult
from layerdiff_core.events import CheckName, CheckOutcome, CheckStatus
from layerdiff_core.format import limits

_TROUBLE_SECONDS = 0.5
_ROUTINE_SECONDS = 10.0  # more passes of what has passed before are only a count

_Key = tuple[str, str, CheckStatus, str]


class Reporter:
    def __init__(self, check: CheckName) -> None:
        self._check = check
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._known: set[_Key] = set()
        self._pending: dict[_Key, tuple[CheckResult, int]] = {}
        self._scheduled = False
        self._routine_due = time.monotonic() + _ROUTINE_SECONDS

    def add(self, result: CheckResult, status: CheckStatus) -> None:
        """One more call with this status, of what `result` tells of."""
        if self._pid != os.getpid():  # forked: the timer is gone, and the counts are the parent's
            self._reset()
        key = result.module, result.op, status, result.message if status == "skipped" else ""
        with self._lock:
            if key in self._known:
                self._pending[key] = result, self._pending.get(key, (result, 0))[1] + 1
                self._schedule()
                return
            is_first = not self._known
            self._known.add(key)
        self._emit(result, status, 1)
        if is_first:  # after the first event, so that it runs before the recording's own exit hook
            atexit.register(self._at_exit)

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        self._send(everything=True)

    def _at_exit(self) -> None:
        if self._pid == os.getpid() and self._pending:
            self._send(everything=True)

    def _schedule(self) -> None:
        if self._pending and not self._scheduled:
            # If no thread can start now, the counts wait for the exit.
            self._scheduled = background.start(self._tick, "layerdiff-checks")

    def _tick(self) -> None:
        time.sleep(_TROUBLE_SECONDS)
        self._send(everything=time.monotonic() > self._routine_due)
        with self._lock:
            self._scheduled = False
            self._schedule()

    def _send(self, everything: bool) -> None:
        with self._lock:
            keys = [key for key in self._pending if everything or key[2] in ("failed", "error")]
            due = [(key[2], *self._pending.pop(key)) for key in keys]
            if everything:
                self._routine_due = time.monotonic() + _ROUTINE_SECONDS
        for status, result, calls in due:
            self._emit(result, status, calls)

    def _emit(self, result: CheckResult, status: CheckStatus, calls: int) -> None:
        described = result.status == status  # the details are of the worst call only
        event = CheckOutcome(
            check=self._check,
            module=result.module[: limits.MODULE_LENGTH],
            op=result.op,
            status=status,
            calls=calls,
            step=result.step,
            message=result.message if described else "",
            metrics=result.metrics if described else {},
        )
        writer.emit(event)
