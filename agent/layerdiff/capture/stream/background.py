"""Threads that the host's thread can start and wait for without taking a lock.

`Thread.start`, `Event` and `Condition` take locks in Python code. An exception from a signal
handler can land there and leave one taken for ever.
"""

import _thread
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from layerdiff_core.interrupts import ignoring

_EXIT_SECONDS = 0.3  # only a thread that waits for the network takes longer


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


def wait_for_threads() -> None:
    """At exit. Python stops a daemon thread wherever it is, and inside torch that aborts the
    process. Any thread can be there, since the garbage collector frees the host's tensors too.
    """
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name.startswith("layerdiff-") and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
