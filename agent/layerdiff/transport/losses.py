"""The count of what was dropped, kept until a frame carries it to the report."""

import threading
import time
from collections.abc import Iterable

from layerdiff_core.events import Event, Loss

# These events are sent only once, so a later frame repeats them if theirs is lost.
_LASTING = ("environment", "model", "token_texts", "unseen", "goodbye")
_LASTING_KEPT = 256
_LONGEST_PAUSE = 60.0


def lasting_events(events: Iterable[Event]) -> list[Event]:
    return [event for event in events if event.kind in _LASTING or event.kind == "loss"]


class Losses:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_reason: dict[str, Loss] = {}
        self._lasting: list[Event] = []
        self._pause = 0.5
        self._next_notice = 0.0

    def add(self, events: Iterable[Event]) -> None:
        """Hold new losses, or the lasting events of a frame that was lost."""
        with self._lock:
            for event in events:
                if isinstance(event, Loss):
                    self._merge(event)
                elif event.kind in _LASTING and len(self._lasting) < _LASTING_KEPT:
                    self._lasting.append(event)

    def take_all(self) -> list[Event]:
        with self._lock:
            lasting, self._lasting = self._lasting, []
        return [*lasting, *self.take_counts()]

    def take_counts(self) -> list[Event]:
        with self._lock:
            counts, self._by_reason = self._by_reason, {}
        return list(counts.values())

    def notice_due(self) -> bool:
        """Whether the counts should go in a frame of their own now. The pauses keep doubling."""
        with self._lock:
            if not self._by_reason or time.monotonic() < self._next_notice:
                return False
            self._next_notice = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            return True

    def _merge(self, loss: Loss) -> None:
        total = self._by_reason.setdefault(loss.reason, Loss(reason=loss.reason))
        total.frames += loss.frames
        total.passes += loss.passes
        total.tensors += loss.tensors
        total.whole_tensors += loss.whole_tensors
        total.raised += loss.raised
