"""Batches that an engine packs into one flat run of rows, request after request."""

import secrets
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import Module

from layerdiff.capture.model.adapter import (
    Feed,
    Grid,
    HostCopy,
    Tokens,
    causal_tokens,
    tokens_by_position,
)
from layerdiff.capture.model.inspection import peek
from layerdiff.capture.state import control
from layerdiff.capture.state.sampling import is_sampled
from layerdiff.capture.stream import writer
from layerdiff_core.events import ADAPTER_KEY, Environment
from layerdiff_core.format.limits import storable
from layerdiff_core.naming import bidirectional_names, chain_names, lora_conditions, seed_name
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import Rows
from layerdiff_core.schedule import Schedule

_noted_adapters = weakref.WeakKeyDictionary[object, set[str]]()  # by the writer of each run


def unknown() -> str:
    """A condition that no other run shares, for rows whose origin cannot be named."""
    return secrets.token_hex(8)


class History:
    """One request's token names so far. After it is made, only the background thread uses it."""

    def __init__(
        self, request: str, prompt: Sequence[int], *conditions: str | int, asked: int | None = None
    ) -> None:
        """`asked` is the length of the request's own prompt, if its answer so far follows."""
        self.request = request
        self.sampled = is_sampled(prompt[:asked], control.current().sample)
        self._prompt = prompt
        self._seed = seed_name(*conditions)
        self._names: list[int] = []
        self.decoding = 0  # as `Feed.decoding`, for this request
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
        table["flags"] |= np.uint32(self.decoding)
        names += table["name"].tolist()
        return table

    def feed_encoder(self, ids: list[int], sequence: int) -> Rows:
        """An encoder is given its whole input at once."""
        table, names = causal_tokens(ids, sequence), bidirectional_names(self._seed, ids)
        table["name"], table["previous"] = names, [0, *names[:-1]]
        table["flags"] = TokenFlag.BIDIRECTIONAL
        return table


def without_prompt(request: str, sampled: bool) -> History:
    """Sampling goes by a request's prompt, so for one that has none the caller decides."""
    history = History(request, ())
    history.sampled = sampled
    return history


class Span(NamedTuple):
    """One request's rows in a pass."""

    history: History | None  # None for rows of the engine's own, such as a health check's
    length: int
    start: int | None = None  # its first position, for models whose own positions are not that


class IdleFeed(Feed):
    """A pass with no sampled request. It is read only if its output holds NaN."""

    is_idle = True

    def __init__(self, rows: int, spans: Callable[[], list[Span]]) -> None:
        self.grid, self._spans = Grid(1, rows), spans

    def resolve(self) -> Tokens:
        return _by_position(self._spans(), self.grid.length)


class PackedFeed(Feed):
    """Rows after the last span are padding.

    A scheduler that runs ahead of the device only knows upper bounds. So starts are read from
    `positions` where they can be, and lengths from `boundaries` where those are given.
    """

    def __init__(
        self,
        spans: list[Span],
        ids: torch.Tensor,
        positions: torch.Tensor,
        boundaries: torch.Tensor | None = None,
        is_encoder: bool = False,
        late: bool = False,  # read the tensors after the pass, which a graph's launch then hides
    ) -> None:
        rows = positions.shape[-1]
        if boundaries is None and not sum(span.length for span in spans) <= min(rows, ids.numel()):
            raise ValueError(f"the requests hold more tokens than the {rows} rows of the batch")
        if positions.numel() != rows and any(span.start is None for span in spans):
            raise ValueError(f"positions of shape {tuple(positions.shape)} give no starts")
        self.grid = Grid(1, rows)
        self.is_idle = bool(spans) and not any(s.history and s.history.sampled for s in spans)
        self._spans, self._is_encoder = spans, is_encoder
        self._tensors = [
            ids.reshape(-1)[:rows],
            positions if positions.numel() == rows else None,
            boundaries,
        ]
        if spans and not is_encoder and ids.numel() >= rows:
            self.ids, self.sequences = self._tensors[0], len(spans)
        self._copies: list[HostCopy | None] = []
        if not late:
            self.finish(None)

    def finish(self, output: object) -> None:
        tensors, self._tensors = self._tensors, []
        if tensors and not self.is_idle:
            self._copies = [None if tensor is None else HostCopy(tensor) for tensor in tensors]

    def resolve_if_free(self) -> None:
        if self._copies:
            super().resolve_if_free()

    def guess(self) -> Tokens:
        return _by_position(self._spans, self.grid.length) if self._spans else super().guess()

    def resolve(self) -> Tokens:
        if self.is_idle:
            return self.guess()
        ids, positions, boundaries = (c.numpy().reshape(-1) if c else None for c in self._copies)
        assert ids is not None
        spans = self._spans or _spans_by_position(positions)
        if boundaries is not None:
            lengths = np.diff(boundaries).tolist()
            spans = [span._replace(length=n) for span, n in zip(spans, lengths, strict=False)]
        tokens, row = _by_position(spans, self.grid.length), 0
        for sequence, (history, length, start) in enumerate(spans):
            if history is not None and history.sampled and length:
                own = ids[row : row + length].tolist()
                first = start if positions is None else int(positions[row])
                tokens.table[row : row + length] = (
                    history.feed_encoder(own, sequence)
                    if self._is_encoder
                    else history.feed(own, first or 0, sequence)
                )
            row += length
        tokens.requests = tokens.requests if self._spans else ()
        tokens.schedule = self._schedule(len(spans), row)
        return tokens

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


def note_sampling(parameters: object) -> int:
    """Report the first request's settings, and return the flag for how this one is decoded."""
    if not writer.current().knows_generation:
        names = ("temperature", "top_k", "top_p", "min_p", "seed")
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        writer.current().note_generation({n: peek(parameters, n) for n in names + penalties})
    if (temperature := peek(parameters, "temperature")) is None:
        return 0
    is_greedy = temperature == 0 or peek(parameters, "top_k") == 1
    return int(TokenFlag.GREEDY if is_greedy else TokenFlag.SAMPLED)


def adapter_condition(name: str, path: str) -> list[str]:
    """What names a LoRA adapter's rows. The run keeps its path, so that replay can load it."""
    noted = _noted_adapters.setdefault(writer.current(), set())
    if name not in noted:
        noted.add(name)
        writer.emit(Environment(values={ADAPTER_KEY + storable(name): storable(str(path))}))
    return list(lora_conditions(name))


def is_encoder(root: Module) -> bool:
    """Both engines' attention layers say whether a token sees those after it."""
    kinds = (peek(module, "attn_type") for module in root.modules())
    names = {getattr(kind, "value", kind) for kind in kinds if kind is not None}
    return names == {"encoder_only"}


def _by_position(spans: list[Span], rows: int) -> Tokens:
    histories, lengths, starts = zip(*spans, strict=True)
    ends = np.minimum(np.cumsum(lengths), rows)
    firsts = np.array([start or 0 for start in starts])
    table = tokens_by_position(firsts, np.diff(ends, prepend=0), rows)
    if None in histories:
        own = [n for n, history in enumerate(histories) if history is None]
        table["flags"][np.isin(table["sequence"], own)] = TokenFlag.PADDING
    sampled = [history is None or history.sampled for history in histories]
    requests = tuple(history.request if history else "" for history in histories)
    return Tokens(table, requests, sampled=None if all(sampled) else np.array(sampled))


def _spans_by_position(positions: NDArray[np.int64] | None) -> list[Span]:
    assert positions is not None
    edges = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
    return [Span(without_prompt("", sampled=True), stop - start) for start, stop in pairwise(edges)]
