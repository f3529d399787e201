"""Finds the models of a process, for a start() that was given none."""

from collections.abc import Callable
from weakref import WeakSet

from torch.nn import Module

from layerdiff.capture.model import models
from layerdiff.recorder import session

# Capture announces a model once, so this outlives any one debugger.
_found: WeakSet[Module] = WeakSet()
_listener: Callable[[Module], None] | None = None


def listen(listener: Callable[[Module], None] | None) -> None:
    """Tell it of the models that have run, and of each new one before it runs. None ends that."""
    global _listener
    _listener = listener
    if listener is not None:
        if _on_found not in models.callbacks:
            session.on_model(_on_found)
        for model in list(_found):
            listener(model)


def _on_found(model: Module) -> None:
    _found.add(model)
    if _listener is not None:
        _listener(model)
