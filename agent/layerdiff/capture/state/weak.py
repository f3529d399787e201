"""A table keyed by identity that keeps none of its keys alive."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class ByIdentity(Generic[_Value]):
    """Unlike `WeakKeyDictionary`, it never calls a key's `==`, and `by_id` is a plain dict."""

    def __init__(self) -> None:
        self.by_id: dict[int, _Value] = {}
        self._references: dict[int, list[weakref.ref[Any]]] = {}

    def get(self, key: object) -> _Value | None:
        return self.by_id.get(id(key))

    def set(self, key: object, value: _Value) -> None:
        number = id(key)
        if number not in self._references:
            # The callbacks run no Python code: a deadline that fired inside one would be lost.
            tables: tuple[dict[int, Any], ...] = (self.by_id, self._references)
            self._references[number] = [weakref.ref(key, partial(t.pop, number)) for t in tables]
        self.by_id[number] = value

    def of(self, key: object, make: Callable[[Any], _Value]) -> _Value:
        """The key's value, which `make(key)` gives the first time."""
        if (value := self.get(key)) is None:
            self.set(key, value := make(key))
        return value

    def pop(self, key: object) -> None:
        self.by_id.pop(id(key), None)

    def alive_keys(self) -> list[Any]:
        alive = (self._references.get(number, ()) for number in list(self.by_id))
        return [key for references in alive if references and (key := references[0]()) is not None]
