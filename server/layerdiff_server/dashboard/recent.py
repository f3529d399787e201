"""A small cache for what the views derive from stored data."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

from cachetools import LRUCache

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """The most recently used values, by a key that changes whenever the value would."""

    def __init__(self, size: int, weigh: Callable[[_Value], int] = lambda _: 1) -> None:
        self._values: LRUCache[Hashable, _Value] = LRUCache(size, weigh)
        self._lock = threading.Lock()

    def get(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        with self._lock, suppress(KeyError):
            return self._values[key]
        built = build()  # outside the lock: one slow run must not hold up the others' pages
        with self._lock, suppress(ValueError):  # a value heavier than the whole cache is not kept
            return self._values.setdefault(key, built)
        return built
