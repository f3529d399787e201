"""Finds each of a model's parameters in a checkpoint, which may name or arrange it otherwise."""

import copy
import importlib.util
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerdiff.tools.replay.checkpoint import ALL_ROWS, Checkpoint
from layerdiff.tools.replay.recording import ReplayError


@dataclass
class _Source:
    """The stored tensors behind one or more parameters."""

    target: str  # the first of those parameters
    converter: Any = None  # transformers' `WeightConverter`, if they are stacked, split or joined
    keys: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by its pattern

    @property
    def names(self) -> list[str]:
        return [name for names in self.keys.values() for name in names]


class Weights:
    def __init__(self, checkpoint: Checkpoint, model: Any, dtype: torch.dtype) -> None:
        self._checkpoint, self._model = checkpoint, model
        self._empty: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._sources = self._find_sources()
        self._converted: dict[str, Tensor] = {}  # what a split made beside the wanted parameter
        plan = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else {}
        self._in_float32 = [re.compile(pattern.replace("*", ".*")) for pattern in plan]
        by_identity = {id(self._empty[name]): source for name, source in self._sources.items()}
        for name, empty in self._empty.items():
            if name not in self._sources and id(empty) in by_identity:  # it is tied to another
                self._sources[name] = by_identity[id(empty)]
            self._check(name)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def dtype(self, name: str) -> torch.dtype:
        is_kept = any(pattern.search(name) for pattern in self._in_float32)
        empty = self._empty[name]
        return torch.float32 if is_kept and empty.is_floating_point() else empty.dtype

    def is_quantized(self, name: str) -> bool:
        return any(map(self._checkpoint.is_quantized, self._sources[name].names))

    def has_rows(self, name: str) -> bool:
        """Whether some rows, or one expert of a stack, can be read without the rest."""
        source, count = self._sources[name], len(self._empty[name])
        if all(len(names) == count > 1 for names in source.keys.values()):
            return True
        only, *others = source.names
        is_plain = source.converter is None or self._empty[name].ndim == 3
        fits = not others and self._checkpoint.shapes[only][0] == count
        return is_plain and fits and self._checkpoint.has_rows(only)

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        source, dtype, shape = self._sources[name], self.dtype(name), self._empty[name].shape
        if name in self._converted:
            tensor = self._converted.pop(name)
        elif source.converter is None or (rows != ALL_ROWS and self._is_in_shape(source, shape)):
            tensor = self._checkpoint.read(source.names[0], dtype, rows)
        else:
            self._converted = self._convert(source, dtype, rows)
            tensor = self._converted.pop(name if name in self._converted else source.target)
        if tensor.shape[1:] != shape[1:] or (rows == ALL_ROWS and tensor.shape != shape):
            raise self._misfit(name, tuple(tensor.shape))
        as_served = self._checkpoint.as_served
        return as_served(name, tensor.to(dtype), rows) if as_served else tensor.to(dtype)

    def _is_in_shape(self, source: _Source, shape: torch.Size) -> bool:
        """Some converters transpose only a tensor of the wrong shape, as any slice would be."""
        is_optional = all(getattr(op, "check_dims", False) for op in source.converter.operations)
        return is_optional and self._checkpoint.shapes[source.names[0]] == tuple(shape)

    def _convert(self, source: _Source, dtype: torch.dtype, rows: slice) -> dict[str, Tensor]:
        converter = copy.deepcopy(source.converter)
        for pattern, names in source.keys.items():
            is_stacked = len(names) > 1  # one tensor for each expert
            for name in names[rows] if is_stacked else names:
                read = partial(self._checkpoint.read, name, dtype, ALL_ROWS if is_stacked else rows)
                converter.add_tensor(source.target, name, pattern, read)
        made = converter.convert(source.target, model=self._model, config=self._model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    def _find_sources(self) -> dict[str, _Source]:
        transforms = _transforms(self._model)
        sources: dict[str, _Source] = {}
        for key in sorted(self._checkpoint.shapes, key=_in_natural_order):
            name, converter, pattern = _renamed(key, transforms)
            if (target := self._with_right_prefix(name)) is None:
                target, converter, pattern = self._with_right_prefix(key), None, ""
            if target is None:
                continue
            source = sources.setdefault(target, _Source(target, converter))
            source.keys[pattern].append(key)
            first, *others = converter.target_patterns if converter else [""]
            split = (target.replace(first, other) for other in others)
            sources |= {name: source for name in split if name in self._empty}
        return sources

    def _with_right_prefix(self, name: str) -> str | None:
        prefix = f"{self._model.base_model_prefix}."
        spellings = (name, prefix + name, name.removeprefix(prefix))
        return next((each for each in spellings if each in self._empty), None)

    def _check(self, name: str) -> None:
        empty, source = self._empty[name], self._sources.get(name)
        if source is None and empty.is_meta:
            raise ReplayError(
                f'"{self._checkpoint.source}" has no weights for {name} of '
                f"{type(self._model).__name__}. Name the checkpoint that was served with --model."
            )
        if source is not None and source.converter is None:
            stored = self._checkpoint.shapes[source.names[0]]
            if stored != tuple(empty.shape):
                raise self._misfit(name, stored)

    def _misfit(self, name: str, stored: tuple[int, ...]) -> ReplayError:
        return ReplayError(
            f'In "{self._checkpoint.source}", {name} has the shape {list(stored)}, but the config '
            f"asks for {list(self._empty[name].shape)}. Check that the two belong together."
        )


def _transforms(model: Any) -> list[Any]:
    """Before version 5, transformers named and arranged parameters as they are stored."""
    if importlib.util.find_spec("transformers.conversion_mapping") is None:
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    return list(get_model_conversion_mapping(model))


def _renamed(key: str, transforms: list[Any]) -> tuple[str, Any, str]:
    """Apply every renaming, and then the first converter that matches, as transformers does."""
    for transform in transforms:
        if not hasattr(transform, "operations"):
            key = transform.rename_source_key(key)[0]
    for transform in transforms:
        if hasattr(transform, "operations"):
            name, pattern = transform.rename_source_key(key)
            if pattern is not None:
                return name, transform, pattern
    return key, None, ""


def _in_natural_order(key: str) -> list[str]:
    return [part.zfill(8) if part.isdigit() else part for part in key.split(".")]
