"""Which tokens each cache holds, followed through crops, copies and beam reordering."""

from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.capture.model.adapter import HostCopy
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.model.inspection import attributes_of, peek, transformers_method
from layerdiff.capture.state.weak import ByIdentity
from layerdiff_core.interrupts import ignoring

_ATTRIBUTE = "_layerdiff_history"
_ROW_MOVERS = ("reorder_cache", "batch_select_indices", "batch_repeat_interleave")


class Held(NamedTuple):
    """For each row of the batch and each slot of the cache: the last real token up to there."""

    names: NDArray[np.uint64]  # 0 before the first
    counts: NDArray[np.int32]
    seeds: NDArray[np.uint64]  # [batch]
    conditions: NDArray[np.float32] | None  # [batch, BUCKETS]
    sampled: NDArray[np.bool_] | None = None  # [batch], unless all are

    def rows(self, indices: Any) -> "Held":
        conditions = None if self.conditions is None else self.conditions[indices]
        sampled = None if self.sampled is None else self.sampled[indices]
        return Held(
            self.names[indices], self.counts[indices], self.seeds[indices], conditions, sampled
        )


class Lineage:
    """Shared by the steps of one generation, so that they can know which requests are sampled."""

    sampled: NDArray[np.bool_] | None = None  # by batch row, as of the latest resolved step

    def of(self, grid: Grid) -> NDArray[np.bool_] | None:
        known = self.sampled
        return known if known is not None and len(known) == grid.batch else None


class History:
    """A cache's content at one moment. The background thread fills it in, later."""

    def __init__(self, source: "tuple[History, HostCopy | list[int] | int] | None" = None) -> None:
        self._held: Held | None = None
        self._source = source
        self.lineage: Lineage = source[0].lineage if source else Lineage()

    def set(self, held: Held) -> None:
        self._held = held

    def get(self) -> Held | None:
        if self._source is not None:
            (before, move), self._source = self._source, None
            if (held := before.get()) is not None:
                if isinstance(move, int):
                    indices: Any = np.arange(len(held.seeds)).repeat(move)
                else:
                    indices = move.numpy() if isinstance(move, HostCopy) else move
                self._held = held.rows(indices)
        return self._held

    def __deepcopy__(self, memo: object) -> "History":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved cache must load without layerdiff, and under `weights_only`."""
        return OrderedDict, ()


_by_anchor = ByIdentity[History]()
_watched_classes: set[type] = set()


def is_cache_object(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


def history_of(cache: object) -> History | None:
    if is_cache_object(cache):
        found = peek(cache, _ATTRIBUTE)
        return found if isinstance(found, History) else None
    anchor = _first_tensor(cache)
    return None if anchor is None else _by_anchor.get(anchor)


def remember(cache: object, history: History) -> None:
    if is_cache_object(cache) and hasattr(cache, "__dict__"):
        vars(cache)[_ATTRIBUTE] = history  # an attribute, so that a deep copy has it too
        _watch_row_moves(type(cache))
    elif (anchor := _first_tensor(cache)) is not None:
        _by_anchor.set(anchor, history)


def filled_slots(cache: Any) -> int | Tensor | None:
    """None where the cache does not say."""
    if is_cache_object(cache):
        if get_length := transformers_method(cache, "get_seq_length"):
            with ignoring(AttributeError, IndexError, NotImplementedError, TypeError, ValueError):
                length = get_length()
                return length if isinstance(length, Tensor) else int(length)
        return None
    return None if _first_tensor(cache) is not None else 0


def _first_tensor(value: Any, depth: int = 0) -> Tensor | None:
    """What a cache of another kind is known by, since lists and tuples have no weak references."""
    if isinstance(value, Tensor):
        return value if value.numel() else None
    if isinstance(value, dict):
        value = list(dict.values(value))
    elif not isinstance(value, (tuple, list)):
        value = list(attributes_of(value).values())
    found = (_first_tensor(item, depth + 1) for item in value[:16] if depth < 4)
    return next((tensor for tensor in found if tensor is not None), None)


def _watch_row_moves(cls: type) -> None:
    if cls in _watched_classes:
        return
    _watched_classes.add(cls)
    for name in _ROW_MOVERS:
        method = getattr(cls, name, None)
        if method is not None and not hasattr(method, "moves_history"):
            setattr(cls, name, _moving_history(method))


def _moving_history(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def move(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = history_of(self)
        result = method(self, *args, **kwargs)
        if before is not None:
            how = next(iter((*args, *kwargs.values())), None)
            if isinstance(how, Tensor) and how.ndim == 1:
                with ignoring(Exception):  # then the history is unknown
                    how = HostCopy(how)
            known = isinstance(how, (HostCopy, list, int))
            vars(self)[_ATTRIBUTE] = History((before, how) if known else None)  # type: ignore[arg-type]
        return result

    move.moves_history = True  # type: ignore[attr-defined]
    return move
