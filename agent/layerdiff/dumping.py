"""`dumper`: recording named values by hand, and steering the recording from code."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from layerdiff import session
from layerdiff.capture import calls, intercept, launch, models, passes, switches, writer
from layerdiff.capture import context as contexts
from layerdiff.capture.state import clock, thread
from layerdiff_core.notices import warn_once
from layerdiff_core.rules import Rules

_Function = TypeVar("_Function", bound=Callable[..., Any])

_outer_values: ContextVar[tuple[dict[str, Any], ...]] = ContextVar("layerdiff_outer", default=())


class Dumper:
    """Use the one instance, `layerdiff.dumper`. Recording a value never raises."""

    def dump(self, name: str, value: Any, **context: object) -> None:
        """Record a tensor, a number, text or any nesting of them.

        A function in place of the value is called only if its result will be recorded.
        """
        try:
            if calls.is_wanted(str(name), "", context):
                if callable(value) and not isinstance(value, Module):
                    value = value()
                calls.record_call(str(name), "", (), _as_tensors(value), "dump", context)
        except Exception as error:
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
        outer = thread.tape
        if outer:
            thread.tape = None  # a weight's rows are no tokens of the running pass
        try:
            for path, tensor in (*model.named_parameters(name), *model.named_buffers(name)):
                self.dump(path, tensor, **context)
                if tensor.is_leaf and tensor.grad is not None:
                    self.dump(f"{path}.grad", tensor.grad, **context)
        finally:
            thread.tape = outer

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

    def step(self) -> None:
        """Begin the next step. A recorded model's pass does so by itself."""
        if not switches.enabled():
            switches.read_variable()
        clock.advance()

    on_forward_pass_start = step

    def set_ctx(self, **values: object) -> None:
        """Tag all that this thread or task records from now on. None removes a tag."""
        contexts.current.set(contexts.merged(contexts.current.get(), values))

    def ctx(self, **values: object) -> "_Tagged":
        """Tag what a `with` block or a decorated function records."""
        return _Tagged(values)

    def override_enable(self, enabled: bool | None) -> None:
        """Act as if LAYERDIFF_ENABLE were on or off. None follows the variable again."""
        switches.override = None if enabled is None else bool(enabled)
        if enabled:
            switches.detached = False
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
        model = getattr(model, "_orig_mod", model)
        rules = (None if text is None else Rules.parse(text) for text in (include, exclude, full))
        models.attachments.set(model, models.Attachment(*rules, name, as_unit))  # type: ignore[call-arg]
        switches.attached = True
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
            switches.detached = True
        else:
            model = getattr(model, "_orig_mod", model)
            models.attachments.pop(model)
            if (owner := models.known_owner(model)) is not None:
                owner.muted = owner.root is model
                owner.survey()
        switches.attached = bool(models.attachments.by_id)
        if not (switches.attached or switches.follows_every_model() or models.callbacks):
            intercept.uninstall()
        self.flush()

    def flush(self, timeout: float = 10.0) -> None:
        """Spool all that is recorded, and wait up to `timeout` seconds for the server."""
        session.flush(timeout)

    def _start(self) -> None:
        writer.follow_environment()
        if switches.enabled():
            launch.join()
        if switches.attached or switches.follows_every_model():
            intercept.install()


class _Tagged:
    """Restores its own keys on leaving, so `set_ctx` of other keys inside the block stays."""

    def __init__(self, values: dict[str, object]) -> None:
        self._values = values

    def __enter__(self) -> None:
        tags = contexts.current.get()
        _outer_values.set((*_outer_values.get(), {k: v for k, v in tags if k in self._values}))
        contexts.current.set(contexts.merged(tags, self._values))

    def __exit__(self, *_: object) -> None:
        *rest, outer = _outer_values.get() or ({},)
        _outer_values.set(tuple(rest))
        others = tuple(pair for pair in contexts.current.get() if pair[0] not in self._values)
        contexts.current.set(contexts.merged(others, outer))

    def __call__(self, function: _Function) -> _Function:
        @wraps(function)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        @wraps(function)
        def yielding(*args: Any, **kwargs: Any) -> Any:
            """The tags hold while the generator runs, not while its consumer does."""
            generator = function(*args, **kwargs)
            resume, argument = generator.send, None
            while True:
                try:
                    with self:
                        item = resume(argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, argument = generator.send, (yield item)
                except BaseException as error:
                    resume, argument = generator.throw, error

        @wraps(function)
        def calling(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        if inspect.iscoroutinefunction(function):
            return cast(_Function, awaiting)
        return cast(_Function, yielding if inspect.isgeneratorfunction(function) else calling)


def _as_tensors(value: Any, depth: int = 0) -> Any:
    """Text becomes its bytes, so that it too is compared exactly."""
    if isinstance(value, (str, bytes)):
        data = value.encode(errors="replace") if isinstance(value, str) else value
        return torch.tensor(list(data), dtype=torch.uint8, device="cpu")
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
if switches.follows_every_model():  # the variable may have been set after Python started
    launch.join()
    intercept.install()
