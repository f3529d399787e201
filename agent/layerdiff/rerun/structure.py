"""Finding and replacing the tensors in a call's arguments and results."""

import copy
import dataclasses
import enum
import types
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from layerdiff.nested import named_leaves
from layerdiff.rerun.errors import Unchecked

Convert = Callable[[Tensor], Tensor]

# Give up beyond this many objects. So large a structure is an engine's runtime.
_MOST_OBJECTS = 20_000
_ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_NEVER_COPIED = (
    type,
    torch.nn.Module,
    enum.Enum,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
)
_SHARED_PACKAGES = ("logging", "threading", "queue", "asyncio", "functools", "torch")


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    return named_leaves(value, torch.is_tensor, name, index="[{}]")


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def map_arguments(value: Any, convert: Convert) -> Any:
    """For an operator's arguments, which nest in plain lists, tuples and dicts only."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(map_arguments(item, convert) for item in value)
    if type(value) is dict:
        return {key: map_arguments(item, convert) for key, item in value.items()}
    return value


class Copier:
    """Copies a structure, so that a rerun can change it freely. Shared parts stay shared.

    Tensors that `named_tensors` finds go through `visible`. Those inside other objects, such as a
    KV cache, go through `held`; with no `held`, such objects are left as they are.
    """

    def __init__(self, visible: Convert, held: Convert | None) -> None:
        self._visible, self._held = visible, held
        # By id. Each original is kept too, so that no other object gets its id.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any, held: bool = False) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if len(self._copies) > _MOST_OBJECTS:
            raise Unchecked("its arguments or state are too intricate to copy")
        if isinstance(value, Tensor):
            convert = self._held if held and self._held else self._visible
            return self._remember(value, convert(value))
        if isinstance(value, tuple):
            items = [self(item, held) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, UserDict):  # such as a tokenizer's batch
            clone = self._remember(value, copy.copy(value))
            clone.data = self(value.data, held)
            return clone
        if isinstance(value, list | dict | deque):
            return self._container(value, held)
        if isinstance(value, set):
            return self._remember(value, copy.copy(value))
        if isinstance(value, torch.Generator):
            return self._remember(value, torch.Generator(value.device).set_state(value.get_state()))
        is_record = dataclasses.is_dataclass(value)
        if not (self._held or is_record) or not _holds_state(value):
            return value
        clone = self._remember(value, copy.copy(value))
        if clone is not value:
            for name, item in list(vars(value).items()):
                if type(item) not in _ATOMS:
                    vars(clone)[name] = self(item, held or not is_record)
        return clone

    def _container(self, value: Any, held: bool) -> Any:
        clone = self._remember(value, copy.copy(value))
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) not in _ATOMS:
                clone[key] = self(item, held)
        return clone

    def _remember(self, value: Any, clone: Any) -> Any:
        self._copies[id(value)] = value, clone
        return clone


def _holds_state(value: Any) -> bool:
    kind = type(value)
    return (
        hasattr(value, "__dict__")
        and not isinstance(value, _NEVER_COPIED)
        and not hasattr(kind, "__del__")  # dropping the copy would release what the original holds
        and not kind.__name__.endswith("Config")
        and kind.__module__.partition(".")[0] not in _SHARED_PACKAGES
    )
