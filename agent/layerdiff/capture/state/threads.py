"""What each thread is recording now. Importing it needs neither torch nor NumPy."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from layerdiff.capture.state.run_state import RunState
    from layerdiff.capture.trace.graph_tape import GraphTape
    from layerdiff.capture.trace.tape import Tape


class ThreadState(threading.local):
    # None outside a pass. False where nothing is captured: a pause, or a pass left unrecorded.
    tape: "Tape | Literal[False] | None" = None
    run: "RunState | None" = None  # of the running pass; None means the default recorder
    capture: "GraphTape | None" = None  # while this thread captures a CUDA graph
    paused = False
    busy = False  # the agent is summarizing


thread = ThreadState()


@contextmanager
def using_tape(
    tape: "Tape | Literal[False] | None", busy: bool = False, run: "RunState | None" = None
) -> Iterator[None]:
    """Record this thread's calls on another tape, or on none, inside the block."""
    outer = thread.tape, thread.busy, thread.run
    try:
        thread.tape, thread.busy, thread.run = tape, busy or thread.busy, run or thread.run
        yield
    finally:
        thread.tape, thread.busy, thread.run = outer
