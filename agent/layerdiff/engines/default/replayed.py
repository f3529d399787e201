"""A call that was captured in a CUDA graph. Its arguments are read again after each replay."""

import weakref
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Module

from layerdiff.capture.model.adapter import Feed, Keep, Tokens
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.model.inspection import mapping_of
from layerdiff.capture.model.models import Model
from layerdiff.engines.default import history
from layerdiff.engines.default.reading import Arguments, cache_among, read_call


class ReplayedCall:
    def __init__(self, model: Model, module: Module, arguments: Arguments, keep: Keep) -> None:
        self._model, self._module = model, weakref.ref(module)
        self.cache = cache_among(arguments)
        # Copy the arguments at this point of the graph, since the graph may change them later.
        self._arguments = {
            name: value if value is self.cache else _kept(value, keep)
            for name, value in arguments.items()
        }
        length = history.filled_slots(self.cache)
        # Keep the cache's length only if it is a tensor. A number would be stale at a replay.
        self._length = keep(length) if isinstance(length, Tensor) else None
        self._grid: Grid | None = None

    def feed(self) -> Feed | None:
        if self._grid is None:
            notes = dict(self._model.notes)
            first = self.read()
            self._model.notes = notes  # that feed is never resolved, so no pass may follow it
            self._grid = first.grid if first else None
        return self._grid and ReplayFeed(self, self._grid)

    def read(self) -> Feed | None:
        module = self._module()
        if module is None:
            return None
        return read_call(self._model, module, self._arguments, lambda _: self._length)


class ReplayFeed(Feed):
    def __init__(self, call: ReplayedCall, grid: Grid) -> None:
        self.grid, self._call = grid, call
        self._feed: Feed | None = None

    def resolve_if_free(self) -> None:
        pass

    def guess(self) -> Tokens:
        before = history.history_of(self._call.cache) if self.grid.length == 1 else None
        return replace(super().guess(), sampled=before.lineage.of(self.grid) if before else None)

    def finish(self, output: object) -> None:
        self._feed = self._call.read()
        if self._feed is not None:
            self._feed.resolve_if_free()
            self._feed.finish(output)

    def resolve(self) -> Tokens:
        assert self._feed is not None
        return self._feed.tokens


def _kept(value: Any, keep: Keep) -> Any:
    if isinstance(value, Tensor):
        return keep(value)
    if (mapping := mapping_of(value)) is not None:
        return {key: _kept(item, keep) for key, item in mapping.items()}
    return [_kept(item, keep) for item in value] if type(value) in (tuple, list) else value
