"""Batches that an engine packs into one flat run of rows, request after request."""

import secrets
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from layerdiff.capture.model.adapter import (
    Feed,
    Grid,
    HostCopy,
    Tokens,
    causal_tokens,
    padding_tokens,
)
from layerdiff.capture.state.weak import ByIdentity
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.rows import Rows
from layerdiff_core.schedule import Schedule


def unknown() -> str:
    """A condition that no other run shares, for rows whose origin cannot be named."""
    return secrets.token_hex(8)


class History:
    """One request's token names so far. After it is made, only the background thread uses it."""

    def __init__(self, request: str, prompt: Sequence[int], *conditions: str | int) -> None:
        self.request = request
        self._prompt = prompt
        self._seed = seed_name(*conditions)
        self._names: list[int] = []
        self.cached = 0  # tokens that the engine took from its prefix cache
        self.cached_ids: tuple[int, ...] = ()  # their ids, if the latest step skipped them

    def feed(self, ids: list[int], start: int, sequence: int) -> Rows:
        """Name the next tokens. `start` skips ahead after a cache hit, and back after a rewind."""
        names = self._names
        if not names or not start:  # the request begins, or begins again after preemption
            self.cached = start
        self.cached_ids = () if names else tuple(self._prompt[:start])
        del names[start:]
        names += chain_names(names[-1] if names else self._seed, self._prompt[len(names) : start])
        if len(names) < start:
            names += chain_names(seed_name(unknown()), range(start - len(names)))
        table = causal_tokens(ids, sequence, start, names[-1] if names else 0, self._seed)
        names += table["name"].tolist()
        return table


class Histories:
    """A history for each of an engine's request objects, for as long as that object lives."""

    def __init__(self) -> None:
        self._known = ByIdentity[History]()

    def of(self, request: object, begin: Callable[[Any], History]) -> History:
        if (history := self._known.get(request)) is None:
            self._known.set(request, history := begin(request))
        return history


class Span(NamedTuple):
    """One request's rows in a pass."""

    history: History | None  # None for rows of the engine's own, such as a health check's
    length: int
    start: int | None = None  # its first position, for models whose own positions are not that


class PackedFeed(Feed):
    """Rows after the last span are padding.

    Starts are read from `positions` where it can be, since a scheduler that runs ahead of the
    device only knows upper bounds.
    """

    def __init__(self, spans: list[Span], ids: torch.Tensor, positions: torch.Tensor) -> None:
        rows = positions.shape[-1]
        if not sum(span.length for span in spans) <= min(rows, ids.numel()):
            raise ValueError(f"the requests hold more tokens than the {rows} rows of the batch")
        self.grid = Grid(1, rows)
        self._spans = spans
        self._ids = HostCopy(ids.reshape(-1)[:rows])
        self._positions = HostCopy(positions) if positions.numel() == rows else None
        if self._positions is None and any(span.start is None for span in spans):
            raise ValueError(f"positions of shape {tuple(positions.shape)} give no starts")

    def resolve(self) -> Tokens:
        ids = self._ids.numpy().tolist()
        positions = self._positions.numpy().reshape(-1) if self._positions else None
        spans = self._spans or _spans_by_position(positions)
        tables, row = [], 0
        for sequence, (history, length, start) in enumerate(spans):
            first = start if positions is None else int(positions[row])
            if history is None:
                tables.append(padding_tokens(length, sequence))
            else:
                tables.append(history.feed(ids[row : row + length], first or 0, sequence))
            row += length
        tables.append(padding_tokens(self.grid.length - row))
        requests = tuple(span.history.request if span.history else "" for span in self._spans)
        return Tokens(np.concatenate(tables), requests, schedule=self._schedule(len(spans), row))

    def _schedule(self, sequences: int, tokens: int) -> Schedule:
        histories = [span.history for span in self._spans]
        return Schedule(
            batch_size=sequences,
            batch_tokens=tokens,
            cached=tuple(history.cached if history else 0 for history in histories),
            cached_ids={n: h.cached_ids for n, h in enumerate(histories) if h and h.cached_ids},
        )


def feed_without_requests(ids: torch.Tensor, positions: torch.Tensor) -> PackedFeed:
    """For an engine that is not understood. Only runs that start at position 0 can be matched."""
    if not ids.numel() == positions.numel() == positions.shape[-1]:
        raise ValueError("token ids and positions differ in shape")
    return PackedFeed([], ids, positions)


def _spans_by_position(positions: NDArray[np.int64] | None) -> list[Span]:
    assert positions is not None
    edges = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
    return [Span(History("", ()), stop - start) for start, stop in pairwise(edges)]
