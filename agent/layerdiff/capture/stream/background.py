"""Threads that the host's thread can start and wait for without taking a lock.

`Thread.start`, `Event` and `Condition` take locks in Python code. An exception from a signal
handler can land there and leave one taken for ever.
"""

import _thread
import threading
from collections.abc import Callable
from queue import SimpleQueue

from layerdiff_core.interrupts import ignoring


def start(work: Callable[[], object], name: str) -> bool:
    """Run `work` on a new daemon thread. False if Python is exiting, and starts no more."""

    def run() -> None:
        thread = threading.Thread(target=work, name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            work()

    with ignoring(RuntimeError):
        _thread.start_new_thread(run, ())
        return True
    return False


def run_and_wait(work: Callable[[], object]) -> None:
    """An exception that interrupts the wait leaves the work to finish."""
    done: SimpleQueue[None] = SimpleQueue()

    def run() -> None:
        try:
            work()
        finally:
            done.put(None)

    if start(run, "layerdiff-flush"):
        done.get()
    else:
        work()
