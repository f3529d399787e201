"""The user's tags, kept apart for each thread and asyncio task."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from layerdiff_core.records import ContextValue

Context = tuple[tuple[str, ContextValue], ...]  # sorted; None hides a key of an outer context

_LONGEST_TEXT = 1000

current: ContextVar[Context] = ContextVar("layerdiff_context", default=())
_Function = TypeVar("_Function", bound=Callable[..., Any])

_outer_values: ContextVar[tuple[dict[str, Any], ...]] = ContextVar("layerdiff_outer", default=())


class Tagged:
    """Restores its own keys on leaving, so `set_ctx` of other keys inside the block stays."""

    def __init__(self, values: dict[str, object]) -> None:
        self._values = values

    def __enter__(self) -> None:
        tags = current.get()
        _outer_values.set((*_outer_values.get(), {k: v for k, v in tags if k in self._values}))
        current.set(merged(tags, self._values))

    def __exit__(self, *_: object) -> None:
        *rest, outer = _outer_values.get() or ({},)
        _outer_values.set(tuple(rest))
        others = tuple(pair for pair in current.get() if pair[0] not in self._values)
        current.set(merged(others, outer))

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


def merged(context: Context, changes: Mapping[str, object]) -> Context:
    values = dict(context) | {_text(key): _plain(value) for key, value in changes.items()}
    return tuple(sorted(values.items()))


def laid_over(base: Mapping[str, ContextValue], context: Context) -> dict[str, ContextValue]:
    return {key: value for key, value in {**base, **dict(context)}.items() if value is not None}


def difference(base: Mapping[str, ContextValue], values: Mapping[str, ContextValue]) -> Context:
    """What must be laid over `base` to give `values`."""
    keys = sorted({*base, *values})
    return tuple((key, values.get(key)) for key in keys if values.get(key) != base.get(key))


def _plain(value: Any) -> ContextValue:
    if _is_tensor(value):
        if not value.is_cpu or value.numel() != 1:  # reading it would wait for the device
            return f"tensor{list(value.shape)}"
        value = value.item()
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) < 1 << 63:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return _text(value)


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _text(value: object) -> str:
    return str(value)[:_LONGEST_TEXT].encode(errors="replace").decode()
