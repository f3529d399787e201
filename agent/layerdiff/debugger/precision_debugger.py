"""msprobe's `PrecisionDebugger`, as a front on the one capture path."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from layerdiff.debugger.conductor import Conductor
from layerdiff.debugger.config import load_config
from layerdiff.nested import named_leaves
from layerdiff.recorder.dumping import dumper
from layerdiff_core.errors import LayerdiffError

_lock = threading.RLock()
_conductor: Conductor | None = None


class PrecisionDebugger:
    """Records between `start()` and `stop()`, whatever LAYERDIFF_ENABLE says.

    A process has one debugger: a new one replaces the last, and the methods work on the class as
    well, from any thread. docs/debugger.md describes the tasks, the levels and config.json.
    """

    def __init__(
        self,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        step: int | str | Sequence[int | str] | None = None,
        *,
        rank: int | str | Sequence[int | str] | None = None,
        enable_dataloader: bool | None = None,
    ) -> None:
        global _conductor
        config = load_config(
            config_path,
            task=task,
            dump_path=dump_path,
            level=level,
            step=step,
            rank=rank,
            enable_dataloader=enable_dataloader,
        )
        with _lock:
            self.close()
            _conductor = Conductor(config, _on_batch)

    @staticmethod
    def start(
        model: Module | Sequence[Module] | None = None, token_range: Sequence[int] | None = None
    ) -> None:
        """Record these models: by default those given before, or else every model.

        `token_range` is the first and the last forward pass to record, counted from 0.
        """
        with _current() as conductor:
            conductor.start([] if model is None else _modules(model), token_range)

    @staticmethod
    def stop() -> None:
        """Stop recording, and spool what was recorded. Call it after the backward pass."""
        with _current() as conductor:
            conductor.stop()

    @staticmethod
    def step() -> None:
        """End this step, stopping if need be."""
        with _current() as conductor:
            conductor.next_step()

    @staticmethod
    def set_init_step(step: int) -> None:
        """Number this step so, as when training resumes from a checkpoint."""
        if type(step) is not int or step < 0:
            raise ValueError(f"The step is {step!r}. Give a whole number, 0 or more.")
        with _current() as conductor:
            conductor.set_step(step)
            conductor.run.clock.step = step

    @staticmethod
    def save(variable: Any, name: str, save_backward: bool = True) -> None:
        """Record a value, and its tensors' gradients as `name.grad`. With no debugger, nothing."""
        conductor = _conductor
        if conductor is None or not conductor.can_save():
            return
        dumper.dump(name, variable)
        if save_backward:
            for path, tensor in named_leaves(variable, torch.is_tensor, name, mappings=Mapping):
                dumper.dump_grad(path, tensor)

    @staticmethod
    def monitor(model: Module | Sequence[Module]) -> None:
        """Summarize each parameter's gradient before each optimizer step."""
        with _current() as conductor:
            for each in _modules(model):
                conductor.monitor(each)

    @staticmethod
    def module_dump(module: Module, name: str) -> None:
        """Record this module as one unit under `name`, with nothing of what runs inside it."""
        with _current() as conductor:
            conductor.begin_unit(_modules([module])[0], name)

    @staticmethod
    def module_dump_end() -> None:
        with _current() as conductor:
            conductor.watchlist.end_unit()

    @staticmethod
    def close() -> None:
        """Stop, and take away all of the debugger's hooks. A process may end without it."""
        global _conductor
        with _lock:
            if _conductor is not None:
                _conductor.close()
                _conductor = None


@contextmanager
def _current() -> Iterator[Conductor]:
    with _lock:
        if _conductor is None:
            raise LayerdiffError("There is no debugger. Create one with PrecisionDebugger(...).")
        yield _conductor


def _on_batch() -> None:
    with _lock:
        if _conductor is not None:
            _conductor.next_batch()


def _modules(model: object) -> list[Module]:
    given: list[Any] = list(model) if isinstance(model, (list, tuple)) else [model]
    for each in given:
        if not isinstance(each, Module):
            raise TypeError(
                f"The debugger needs a torch.nn.Module, not a {type(each).__name__}. "
                "Pass the model that it holds."
            )
    return given


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
