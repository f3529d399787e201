"""What the checks, the debugger and the engine adapters need of the recording in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from layerdiff.capture.hooks import eager, observers
from layerdiff.capture.model import models
from layerdiff.capture.state.run_state import current_run
from layerdiff.capture.state.threads import thread
from layerdiff.recorder.install import install

if TYPE_CHECKING:
    from torch.nn import Module


def current_step() -> int:
    return current_run().clock.step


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


def observe(observer: observers.Observer, module: "Module | None" = None) -> Callable[[], None]:
    """Pass each eager call of the module, or of every module, to `observer`. Return the undo."""

    def stop() -> None:
        observers.remove(observer, module)
        eager.uninstall_if_idle()

    observers.add(observer, module)
    install()
    return stop
