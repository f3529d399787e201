"""Finds the tensors, or other leaves, in nested arguments and results. It needs no torch."""

from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

_DEEPEST = 32  # a structure may hold itself


def named_leaves(
    value: Any,
    is_leaf: Callable[[Any], bool],
    name: str = "",
    *,
    index: str = ".{}",
    depth: int = _DEEPEST,
    most: int | None = None,
    mappings: Any = dict,
) -> Iterator[tuple[str, Any]]:
    """Each leaf in lists, tuples, dicts and dataclasses, with its path after `name`.

    `index` formats a place in a sequence, and `most` bounds the items read from each container.
    Other objects, such as caches, are not looked into, so no code of the host's runs. Give
    `mappings=Mapping` to read every mapping.
    """
    items: Iterable[tuple[Any, Any]]
    step = ".{}"
    if is_leaf(value):
        yield name, value
        return
    if isinstance(value, UserDict):
        value = vars(value).get("data")
    if isinstance(value, (list, tuple)):
        items, step = enumerate(value), index
    elif isinstance(value, dict):
        items = dict.items(value)
    elif isinstance(value, mappings):
        items = value.items()
    elif hasattr(type(value), "__dataclass_fields__"):
        items = getattr(value, "__dict__", {}).items()
    else:
        return
    for key, item in islice(items, most) if depth else ():
        path = name + step.format(key)
        yield from named_leaves(
            item, is_leaf, path, index=index, depth=depth - 1, most=most, mappings=mappings
        )
