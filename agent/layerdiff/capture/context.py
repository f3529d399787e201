"""The user's tags, kept apart for each thread and asyncio task."""

import math
from collections.abc import Mapping
from contextvars import ContextVar

import numpy as np
import torch

from layerdiff_core.records import ContextValue

Context = tuple[tuple[str, ContextValue], ...]  # sorted; None hides a key of an outer context

_LONGEST_TEXT = 1000

current: ContextVar[Context] = ContextVar("layerdiff_context", default=())


def merged(context: Context, changes: Mapping[str, object]) -> Context:
    values = dict(context) | {_text(key): _plain(value) for key, value in changes.items()}
    return tuple(sorted(values.items()))


def laid_over(base: Mapping[str, ContextValue], context: Context) -> dict[str, ContextValue]:
    return {key: value for key, value in {**base, **dict(context)}.items() if value is not None}


def difference(base: Mapping[str, ContextValue], values: Mapping[str, ContextValue]) -> Context:
    """What must be laid over `base` to give `values`."""
    keys = sorted({*base, *values})
    return tuple((key, values.get(key)) for key in keys if values.get(key) != base.get(key))


def _plain(value: object) -> ContextValue:
    if isinstance(value, torch.Tensor):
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


def _text(value: object) -> str:
    return str(value)[:_LONGEST_TEXT].encode(errors="replace").decode()
