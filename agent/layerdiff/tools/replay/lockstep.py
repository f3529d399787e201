"""Runs several forward passes in turn on one thread, so that they can share each loaded weight."""

from collections.abc import Callable, Sequence
from typing import Any

import greenlet  # type: ignore[import-untyped]

from layerdiff.capture.hooks.passes import latest
from layerdiff.capture.state.threads import thread

# The agent keeps the running pass in these, so each lane needs a copy of its own.
_THREAD_STATE = (thread, latest)


class _Lane(greenlet.greenlet):  # type: ignore[misc]
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(work)
        self.place = (0, 0)  # stages begun, and the part of the stage that it waits for
        self._state = _saved()

    def resume(self, switch: Callable[[], Any]) -> None:
        outer = _saved()
        _restore(self._state)
        try:
            switch()
        finally:
            self._state = _saved()
            _restore(outer)


def run_in_lockstep(passes: Sequence[Callable[[], None]], on_stage: Callable[[int], None]) -> None:
    """Always resume the pass that is furthest behind. `on_stage` gets the stages it has begun."""
    lanes = [_Lane(work) for work in passes]
    try:
        while waiting := [lane for lane in lanes if not lane.dead]:
            lane = min(waiting, key=lambda lane: lane.place)
            on_stage(lane.place[0])
            lane.resume(lane.switch)
    finally:
        for lane in lanes:
            if not lane.dead:
                lane.resume(lane.throw)


def wait_for_stage() -> None:
    """Return once every pass has finished the stage before this one, such as a layer."""
    if isinstance(lane := greenlet.getcurrent(), _Lane):
        _wait(lane, (lane.place[0] + 1, 0))


def wait_for_part(number: int) -> None:
    """Return once no pass needs an earlier part of this stage, such as an expert."""
    if isinstance(lane := greenlet.getcurrent(), _Lane):
        _wait(lane, (lane.place[0], number + 1))


def _wait(lane: _Lane, place: tuple[int, int]) -> None:
    if place != lane.place and lane.parent is not None:
        lane.place = place
        lane.parent.switch()


def _saved() -> list[dict[str, Any]]:
    return [dict(vars(local)) for local in _THREAD_STATE]


def _restore(state: list[dict[str, Any]]) -> None:
    for local, values in zip(_THREAD_STATE, state, strict=True):
        vars(local).clear()
        vars(local).update(values)
