"""Looking at the host's objects without running their code, or keeping them alive.

A property or a `__getattr__` can do anything. Reading a parametrized `weight` changes the model.
"""

import inspect
import sys
from collections import UserDict
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, FunctionType, MemberDescriptorType
from typing import Any

from torch.nn import Module

from layerdiff_core.interrupts import ignoring

_MISSING = object()
_SHARES_LOCALS = {"locals", "vars", "exec", "eval"}


def peek(holder: object, name: str, default: Any = None) -> Any:
    """An attribute that is stored, and not one that code would compute."""
    if isinstance(holder, Module):
        own = vars(holder)
        for table in (own, *(own.get(key, ()) for key in ("_modules", "_parameters", "_buffers"))):
            if name in table:
                return table[name]
        if not any(name in vars(cls) for cls in type(holder).__mro__):
            return default
    value = inspect.getattr_static(holder, name, _MISSING)
    if type(value) is MemberDescriptorType:  # a slot
        return getattr(holder, name, default)
    return default if value is _MISSING or hasattr(type(value), "__get__") else value


def wrapped_layer(module: Module) -> Module:
    """The layer that an engine's LoRA wrapper stands in for, or else the module itself."""
    is_wrapper = module._modules.keys() == {"base_layer"} and not module._parameters
    return peek(module, "base_layer") if is_wrapper else module


def attributes_of(holder: object) -> dict[str, Any]:
    with ignoring(AttributeError):
        return dict(object.__getattribute__(holder, "__dict__"))
    return {}


def mapping_of(value: object) -> dict[Any, Any] | None:
    """The items of a dict, or of a wrapper of one such as a tokenizer's batch."""
    inner = peek(value, "data") if isinstance(value, UserDict) else value
    return dict(dict.items(inner)) if isinstance(inner, dict) else None


def defines(holder: object, name: str) -> bool:
    found = (peek(holder, name, _MISSING), inspect.getattr_static(holder, name, _MISSING))
    return any(value is not _MISSING for value in found)


def transformers_method(holder: object, name: str) -> Callable[[], Any] | None:
    """A getter as the transformers library wrote it, known to change nothing. Not an override."""
    function = inspect.getattr_static(type(holder), name, None)
    is_theirs = type(function) is FunctionType and function.__module__.startswith("transformers.")
    return partial(function, holder) if is_theirs else None


def uncompiled(module: Module) -> Module:
    """The module inside the wrapper that torch.compile returns."""
    inner: Module = dict(vars(module).get("_modules", {}).items()).get("_orig_mod", module)
    return inner


def config_of(module: Module) -> Any:
    """A model's config. A wrapper that forwards attributes, as PEFT's does, has its model's."""
    config = peek(module, "config")
    forwards = type(module).__getattr__ is not Module.__getattr__ or defines(module, "config")
    if config is None and forwards:
        found = (peek(part, "config") for part in module.modules())
        return next((each for each in found if each is not None), None)
    return config


def calling_frames() -> Iterator[FrameType]:
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a running function's variables."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # Before 3.13, reading them leaves a snapshot on the frame, which would keep a deleted tensor
    # alive. It is the very dict that `locals()` returns, so a function that uses it is left alone.
    if not _SHARES_LOCALS.isdisjoint(code.co_names):
        return {}
    snapshot = frame.f_locals
    values = dict(snapshot)
    if frame.f_trace is None:  # a debugger writes the snapshot back
        snapshot.clear()
    return values
