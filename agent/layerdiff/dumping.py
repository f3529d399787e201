"""`dumper`: recording named values by hand, and steering the recording from code."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.dlpack import from_dlpack

from layerdiff import session
from layerdiff.arrays.tokens import GivenTokens, tokens_or_warning
from layerdiff.capture.hooks import calls, eager, passes
from layerdiff.capture.hooks.compiled.graph_safe import graph_safe
from layerdiff.capture.model import models
from layerdiff.capture.model.adapter import Feed, Grid, Tokens
from layerdiff.capture.model.inspection import uncompiled
from layerdiff.capture.state import context as contexts
from layerdiff.capture.state import launch
from layerdiff.capture.state.switches import switches
from layerdiff.capture.state.threads import clock, thread, using_tape
from layerdiff.capture.stream import writer
from layerdiff.install import install
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once
from layerdiff_core.rules import Rules

_WATCHED = [f"LAYERDIFF_{name}" for name in ("ENABLE", "RUN", "PROJECT", "DIR", "SERVER")]


class _GivenFeed(Feed):
    def __init__(self, given: GivenTokens) -> None:
        self.grid, self._table = Grid(given.batch, given.length), given.table

    def resolve(self) -> Tokens:
        return Tokens(self._table)


class Dumper:
    """Use the one instance, `layerdiff.dumper`. Recording a value never raises."""

    def __init__(self) -> None:
        self._start()

    @graph_safe
    def dump(self, name: str, value: Any, **context: object) -> None:
        """Record a tensor, a number, text or any nesting of them.

        A function in place of the value is called only if its result will be recorded.
        """
        try:
            self._notice_variables()
            if calls.is_wanted(str(name), "", context):
                if callable(value) and not isinstance(value, Module):
                    value = value()
                calls.record_call(str(name), "", (), _as_tensors(value), "dump", context)
        except Exception as error:
            pass_on_interrupt(error)
            warn_once(f"dump {name}", f"The dump {name!r} is not recorded: {error!r}.")
            writer.count_loss("dumps could not be read", tensors=1)

    def dump_dict(self, name: str, values: Any, **context: object) -> None:
        """Record each item of a mapping, or each attribute of an object, as `name.key`."""
        items = values if isinstance(values, Mapping) else getattr(values, "__dict__", {})
        for key, value in list(items.items()):
            if isinstance(values, Mapping) or not (key.startswith("_") or callable(value)):
                self.dump(f"{name}.{key}", value, **context)

    def dump_model(self, model: Module, name: str = "", **context: object) -> None:
        """Record each parameter and buffer under its path, and gradients as `path.grad`."""
        # A weight's rows are no tokens of the running pass.
        with using_tape(False if thread.tape is False else None):
            for path, tensor in (*model.named_parameters(name), *model.named_buffers(name)):
                self.dump(path, tensor, **context)
                if tensor.is_leaf and tensor.grad is not None:
                    self.dump(f"{path}.grad", tensor.grad, **context)

    def dump_grad(self, name: str, tensor: Tensor, **context: object) -> None:
        """Record the tensor's gradient as `name.grad` when the next backward pass reaches it."""
        name = f"{name}.grad"
        if not getattr(tensor, "requires_grad", False) or not calls.is_wanted(name, "", context):
            return
        tags = dict(contexts.current.get()) | context  # the backward pass may run on another thread
        origin = calls.current_origin()

        def record(gradient: Tensor) -> None:
            handle.remove()
            calls.record_call(name, "", (), gradient, "dump", tags, origin)

        handle = tensor.register_hook(record)

    @contextmanager
    def tokens(
        self, ids: Any, *, mask: Any = None, past: int = 0, causal: bool = True
    ) -> Iterator[None]:
        """Give the block's dumps these tokens, [batch, tokens], as a step of their own.

        The first `past` columns are in a cache, and have no rows. A 0 in `mask` marks padding.
        """
        self.step()
        given = tokens_or_warning(ids, mask, past, causal)
        outer = calls.given_feed.set(_GivenFeed(given) if given else None)
        try:
            yield
        finally:
            calls.given_feed.reset(outer)

    @graph_safe
    def step(self) -> None:
        """Begin the next step. A recorded model's pass does so by itself."""
        self._notice_variables()
        clock.advance()

    on_forward_pass_start = step

    @graph_safe
    def set_ctx(self, **values: object) -> None:
        """Tag all that this thread or task records from now on. None removes a tag."""
        contexts.current.set(contexts.merged(contexts.current.get(), values))

    def ctx(self, **values: object) -> contexts.Tagged:
        """Tag what a `with` block or a decorated function records."""
        return contexts.Tagged(values)

    def override_enable(self, enabled: bool | None) -> None:
        """Act as if LAYERDIFF_ENABLE were on or off. None follows the variable again."""
        switches.override(None if enabled is None else bool(enabled))
        self._start()

    def attach(
        self,
        model: Module,
        include: str | None = None,
        exclude: str | None = None,
        full: str | None = None,
        name: str | None = None,
        as_unit: bool = False,
    ) -> None:
        """Record this model, whatever LAYERDIFF_ENABLE says.

        `include` and `exclude` replace the variables' rules for it, and `full` adds to
        LAYERDIFF_FULL. `as_unit` leaves out its parts, and `name` replaces its own path.
        """
        if not isinstance(model, Module):
            raise TypeError(
                f"attach needs a torch.nn.Module, not a {type(model).__name__}. "
                "Pass the model that it holds."
            )
        model = uncompiled(model)
        wanted, unwanted, whole = (
            Rules.parse(text or "") or None for text in (include, exclude, full)
        )
        models.attachments.set(model, models.Attachment(wanted, unwanted, whole, name, as_unit))
        switches.set_attached(True)
        self._start()
        owner = passes.model_of(model, model)
        if owner is not None and owner.root is not model and not passes.is_followed(model):
            owner = models.Model(model, owner.adapter)
        if owner is not None:
            owner.muted = False
            owner.survey()

    def detach(self, model: Module | None = None) -> None:
        """Stop recording this model, or every model, and flush."""
        if model is None:
            models.attachments.by_id.clear()
            switches.detach_all()
        else:
            model = uncompiled(model)
            models.attachments.pop(model)
            if (owner := models.known_owner(model)) is not None:
                owner.muted = owner.root is model
                owner.survey()
        switches.set_attached(bool(models.attachments.by_id))
        if not (switches.attached or switches.follows_every_model() or models.callbacks):
            eager.uninstall()
        self.flush()

    def flush(self, timeout: float = 10.0) -> None:
        """Spool all that is recorded, and wait up to `timeout` seconds for the server."""
        session.flush(timeout)

    def _notice_variables(self) -> None:
        """A program, or a test, may set them after it has imported this module."""
        if thread.tape is None and self._variables != _variables():
            self._start()

    def _start(self) -> None:
        self._variables = _variables()
        writer.follow_environment()
        if switches.enabled():
            launch.join()
        if switches.attached or switches.follows_every_model():
            install()


def _variables() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, _WATCHED))


def _as_tensors(value: Any, depth: int = 0) -> Any:
    """Text becomes its bytes, so that it too is compared exactly."""
    if isinstance(value, (str, bytes)):
        data = value.encode(errors="replace") if isinstance(value, str) else value
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")
    if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(value, order="C").view(np.int16)).view(torch.bfloat16)
    if not isinstance(value, (Tensor, np.ndarray)) and hasattr(value, "__dlpack__"):
        return from_dlpack(value)
    if isinstance(value, (bool, int, float, complex, np.generic, np.ndarray)):
        return torch.from_numpy(np.array(value, order="C"))
    if depth < 4 and isinstance(value, Mapping):
        return {key: _as_tensors(item, depth + 1) for key, item in value.items()}
    if depth < 4 and isinstance(value, (tuple, list)):
        if value and all(isinstance(item, (bool, int, float)) for item in value):
            return torch.from_numpy(np.array(value))
        return [_as_tensors(item, depth + 1) for item in value]
    return value


dumper = Dumper()
