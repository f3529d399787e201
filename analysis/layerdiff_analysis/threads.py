"""Threads for the parts of a comparison that run without the interpreter lock."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")

# More would only wait for the thread that runs the Python.
CORES = min(os.cpu_count() or 1, 8)


def start(work: Callable[[], _Result]) -> Future[_Result]:
    return _threads(os.getpid()).submit(work)


def run_all(tasks: Iterable[Callable[[], _Result]]) -> list[_Result]:
    """The caller does every task that no thread has begun, so it never waits in the queue."""
    begun = [(task, start(task)) for task in tasks]
    own = {future: task() for task, future in reversed(begun) if future.cancel()}
    return [own[future] if future in own else future.result() for _, future in begun]


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """A forked child needs threads of its own."""
    return ThreadPoolExecutor(CORES, "layerdiff-analysis")
