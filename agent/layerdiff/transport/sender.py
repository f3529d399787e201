"""Delivering frames at least once, in order while the server allows it."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from layerdiff.transport.link import Answer, Link
from layerdiff_core.events import Event
from layerdiff_core.format import spool
from layerdiff_core.notices import warn_once

REQUEST_SECONDS = 60.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_LONGEST_RETRY_AFTER = 600.0
_HURRIED_PAUSE = 0.15  # while someone waits in `flush`
_PATIENCE = 5  # passing failures before a warning
# Spooled frames stay in memory too up to here, which spares reading them back, and keeps a local
# command that empties the spool from taking them away.
_CACHE_BYTES = 32 << 20


@dataclass(eq=False)
class Outgoing:
    size: int
    passes: int
    lasting: list[Event]
    path: Path | None  # None if the spool could not take it
    data: memoryview | None
    server_errors: int = 0


class Sender:
    """`add` and `wait` may be called from any thread, and `send_next` from one at a time."""

    def __init__(
        self, link: Link, memory_limit: int, on_refused: Callable[[Outgoing, Answer], None]
    ) -> None:
        self.link = link
        self.healthy = False  # the latest frame was stored
        self._memory_limit = memory_limit
        self._on_refused = on_refused
        self._changed = threading.Condition()
        self._queue: deque[Outgoing] = deque()
        self._memory = 0
        self._failures = 0  # in a row
        self._dead_ends = 0  # answers that waiting a moment will not change
        self._failed_at = 0.0
        self._pause = 0.0
        self._asked_to_wait_until = 0.0
        self._hurry_until = 0.0

    def add(self, frame: Outgoing, *, notice: bool) -> bool:
        """False if the frame is not spooled and memory has no room for it."""
        with self._changed:
            needed = self._memory + frame.size
            if frame.path and needed > min(_CACHE_BYTES, self._memory_limit // 2):
                frame.data = None
            elif not frame.path and needed > self._memory_limit + notice * (64 << 10):
                return False
            self._memory += frame.size if frame.data else 0
            self._queue.append(frame)
            return True

    def unsent(self) -> list[Outgoing]:
        with self._changed:
            return list(self._queue)

    def seconds_until_due(self) -> float | None:
        """None while there is nothing to send."""
        with self._changed:
            if not self._queue:
                return None
            now = time.monotonic()
            pause = min(self._pause, _HURRIED_PAUSE) if now < self._hurry_until else self._pause
            return max(self._failed_at + pause - now, self._asked_to_wait_until - now, 0.0)

    def send_next(self, timeout: float = REQUEST_SECONDS) -> None:
        frame = self._queue[0]
        try:
            data = frame.data or (frame.path.read_bytes() if frame.path else b"")
        except OSError:
            self._finish(frame)  # the local store or `layerdiff upload` has taken it, or will
            return
        answer = self.link.send(data, timeout)
        self.healthy = answer.kind == "stored"
        if answer.kind == "stored":
            if frame.path:
                spool.remove(frame.path)
        elif answer.kind == "refused":
            if frame.path:
                spool.set_aside(frame.path, f"{answer.status}: {answer.reason}")
            self._on_refused(frame, answer)
        else:
            self._back_off(frame, answer)
            return
        self._finish(frame)

    def hurry(self, deadline: float) -> Callable[[], bool]:
        """Shorten the pauses. The result tells whether waiting for the queue is still of use."""
        with self._changed:
            self._hurry_until = max(self._hurry_until, deadline)
            dead_ends = self._dead_ends
        return lambda: (
            bool(self._queue)
            and self._dead_ends == dead_ends
            and max(time.monotonic(), self._asked_to_wait_until) < deadline
        )

    def wait(self, worthwhile: Callable[[], bool], deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not worthwhile(), max(deadline - time.monotonic(), 0))

    def _finish(self, frame: Outgoing) -> None:
        with self._changed:
            self._queue.popleft()
            self._memory -= frame.size if frame.data else 0
            self._failures, self._pause = 0, 0.0
            self._changed.notify_all()

    def _back_off(self, frame: Outgoing, answer: Answer) -> None:
        if answer.kind != "busy" or self._failures >= _PATIENCE:
            place = "the spool" if frame.path else "memory"
            warn_once(
                f"send:{answer.kind}",
                f"{self.link.address} is not taking frames. {answer.reason} "
                f"They wait in {place}, and sending is retried.",
            )
        with self._changed:
            self._failures += 1
            self._dead_ends += answer.kind != "busy"
            self._failed_at = time.monotonic()
            pause = min(_FIRST_PAUSE * 2 ** min(self._failures - 1, 16), _LONGEST_PAUSE)
            # Spread many agents' retries, and leave the host's random state alone.
            self._pause = pause * random.SystemRandom().uniform(0.5, 1.0)
            if answer.retry_after is not None:
                asked = min(answer.retry_after, _LONGEST_RETRY_AFTER)
                self._asked_to_wait_until = self._failed_at + asked
            # The fault may lie with this one frame, so let the others pass it.
            frame.server_errors += answer.kind == "busy" and answer.status not in (429, 503)
            if frame.server_errors >= 3:
                self._queue.rotate(-1)
            self._changed.notify_all()
