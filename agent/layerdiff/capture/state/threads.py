"""The state that all of the agent shares. Importing it needs neither torch nor NumPy."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from layerdiff.capture.state.switches import switches

if TYPE_CHECKING:
    from layerdiff.capture.trace.graph_tape import GraphTape
    from layerdiff.capture.trace.tape import Tape


class ThreadState(threading.local):
    # None outside a pass. False where nothing is captured: a pause, or a pass left unrecorded.
    tape: "Tape | Literal[False] | None" = None
    capture: "GraphTape | None" = None  # while this thread captures a CUDA graph
    paused = False
    busy = False  # the agent is summarizing


class StepClock:
    """Counts forward passes from 0, whether a model begins them or the user does."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.step = 0
        self._begun = False
        self._has_pass = False

    def advance(self) -> None:
        """Begin a step. Before anything has happened, that is step 0."""
        self.step += self._begun
        self._begun, self._has_pass = True, False

    def use(self) -> int:
        """The step of something that happens now."""
        self._begun = True
        return self.step

    @property
    def upcoming(self) -> int:
        """A model's pass begins a step, unless the user just began one for it."""
        return self.step + (self._has_pass and switches.passes_count_steps())

    def begin_pass(self) -> int:
        self.step = step = self.upcoming
        self._begun = self._has_pass = True
        return step


thread = ThreadState()
clock = StepClock()


@contextmanager
def using_tape(tape: "Tape | Literal[False] | None", busy: bool = False) -> Iterator[None]:
    """Record this thread's calls on another tape, or on none, inside the block."""
    outer = thread.tape, thread.busy
    try:
        thread.tape, thread.busy = tape, busy or thread.busy
        yield
    finally:
        thread.tape, thread.busy = outer
