"""A small cache for what the views derive from stored data."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache, cached

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """The most recently used values, by a key that changes whenever the value would."""

    def __init__(self, size: int, weigh: Callable[[_Value], int] = lambda _: 1) -> None:
        # `cached` builds outside its lock, so one slow run does not hold up the others' pages.
        keep = cached(LRUCache(size, weigh), lambda key, _: key, threading.Lock())
        self.get: Callable[[Hashable, Callable[[], _Value]], _Value] = keep(lambda _, make: make())
