"""What the checks, the debugger and the engine adapters need of the recording in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from layerdiff.capture.model import models
from layerdiff.capture.state.threads import clock, thread
from layerdiff.capture.stream import writer
from layerdiff.install import install
from layerdiff_core.notices import warn_once

if TYPE_CHECKING:
    from torch.nn import Module

    from layerdiff_core.events import Event

__all__ = ["current_step", "emit", "flush", "is_capturing", "on_model", "paused", "warn_once"]


def emit(event: "Event") -> None:
    """Queue an event for the run. Unless layerdiff is enabled, do nothing."""
    writer.emit(event)


def current_step() -> int:
    return clock.step


@contextmanager
def paused() -> Iterator[None]:
    """Capture nothing on this thread inside the block."""
    outer = thread.tape, thread.paused
    thread.tape, thread.paused = False, True
    try:
        yield
    finally:
        thread.tape, thread.paused = outer


def is_capturing() -> bool:
    """Whether the operators now running on this thread are the agent's, not the model's."""
    return thread.busy


def on_model(callback: "Callable[[Module], None]") -> None:
    """Call back once for each root model, before its next pass."""
    models.callbacks.append(callback)
    install()


def flush(timeout: float = 10.0) -> None:
    """Spool everything recorded so far, and wait up to `timeout` seconds for the server."""
    writer.flush(timeout)
