"""A small cache for what the views derive from stored data."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """The most recently used values, by a key that changes whenever the value would."""

    def __init__(self, size: int, weigh: Callable[[_Value], int] = lambda _: 1) -> None:
        self._room, self._weigh = size, weigh
        self._values: OrderedDict[Hashable, _Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, build: Callable[[], _Value]) -> _Value:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        built = build()  # outside the lock: one slow run must not hold up the others' pages
        with self._lock:
            if key in self._values:
                return self._values[key]
            self._values[key] = built
            self._room -= self._weigh(built)
            while self._room < 0:
                self._room += self._weigh(self._values.popitem(last=False)[1])
        return built
