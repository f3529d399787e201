"""Tells the host's own exceptions from the agent's errors.

Celery, RQ and pytest-timeout set deadlines by raising from a signal handler or from another
thread. Such an exception can be of any class, and appears at whatever line is running. So every
handler that can run on the host's thread calls `pass_on_interrupt` first.
"""

import dis
import inspect
import traceback
from itertools import pairwise
from types import FrameType, FunctionType, TracebackType

_RAISE = bytes([dis.opmap["RAISE_VARARGS"]])


def pass_on_interrupt(error: BaseException) -> None:
    """Raise `error` again, unless the code that the agent ran is what caused it."""
    if not isinstance(error, Exception) or _from_handler(error) or _from_other_thread(error):
        raise error


class ignoring:
    """`contextlib.suppress` for the host's thread."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if not isinstance(error, self._kinds):
            return False
        pass_on_interrupt(error)
        return True


def _from_handler(error: Exception) -> bool:
    """Python hands a signal handler or a tracer the frame that it interrupted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        any(argument is caller for argument in _arguments(callee))
        for caller, callee in pairwise(frames)
        if not callee.f_globals.get("__name__", "").startswith(("layerdiff", "inspect"))
    )


def _arguments(frame: FrameType) -> list[object]:
    names, rest, _, values = inspect.getargvalues(frame)
    others = values.get(rest or "")
    return [*map(values.get, names), *(others if type(others) is tuple else ())]


def _from_other_thread(error: Exception) -> bool:
    """Another thread can only name a class. No `raise` made it, and it was given no arguments."""
    last: TracebackType | None = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or last.tb_lasti < 0 or isinstance(error, (MemoryError, StopIteration)):
        return False
    if last.tb_frame.f_code.co_code[last.tb_lasti :][:1] == _RAISE:
        return False
    init = type(error).__init__
    if not isinstance(init, FunctionType):
        return not error.args
    return init.__code__.co_argcount - len(init.__defaults__ or ()) <= 1
