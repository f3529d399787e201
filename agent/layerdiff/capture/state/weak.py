"""A table keyed by identity that keeps none of its keys alive."""

import weakref
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class ByIdentity(Generic[_Value]):
    """Unlike `WeakKeyDictionary`, it never calls a key's `==`, and `by_id` is a plain dict."""

    def __init__(self) -> None:
        self.by_id: dict[int, _Value] = {}
        self._references: dict[int, weakref.ref[Any]] = {}

    def get(self, key: object) -> _Value | None:
        return self.by_id.get(id(key))

    def set(self, key: object, value: _Value) -> None:
        number, values, references = id(key), self.by_id, self._references

        def forget(_: object) -> None:
            values.pop(number, None)
            references.pop(number, None)

        if number not in references:
            references[number] = weakref.ref(key, forget)
        values[number] = value

    def pop(self, key: object) -> None:
        self.by_id.pop(id(key), None)
