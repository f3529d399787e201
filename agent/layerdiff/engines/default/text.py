"""Naming the tokens of a batch. All but the copying happens on the background thread."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.engines.adapter import Feed, Grid, HostCopy, Tokens, causal_tokens
from layerdiff.engines.default import samples
from layerdiff.engines.default.history import Held, History, is_cache_object, remember
from layerdiff.engines.default.samples import Sketches, Summaries
from layerdiff.engines.default.traits import CACHE_NAME
from layerdiff_core.naming import bidirectional_names, seed_name
from layerdiff_core.records import TOKEN, TokenFlag
from layerdiff_core.rows import BUCKETS, Rows

Recent = list[tuple[Feed, Summaries]]


@dataclass
class Text:
    """A [batch, length] of tokens as the caller gave them."""

    batch: int
    length: int
    ids: HostCopy | None = None
    embeds: Summaries | None = None
    embeddings: Recent = field(default_factory=list)
    mask: HostCopy | None = None  # [batch, keys]
    positions: HostCopy | int | None = None
    boundaries: HostCopy | None = None  # cumulative lengths of packed sequences
    may_be_packed: bool = False
    types: HostCopy | None = None

    def read(self, past: int) -> tuple[NDArray[np.int64], NDArray[np.bool_], Sketches | None]:
        """Ids (-1 where unknown), which are not padding, and a sketch of the unknown ones."""
        shape = (self.batch, self.length)
        real = np.ones(shape, bool)
        if self.mask is not None:
            mask = self.mask.numpy() != 0
            start = past if mask.shape[1] >= past + self.length else mask.shape[1] - self.length
            real = mask[:, start : start + self.length] & real
        if self.embeds is None:
            assert self.ids is not None
            return self.ids.numpy().reshape(shape).astype(np.int64), real, None
        rows = self.embeds.rows[0]
        ids = samples.find_ids(rows["hash"], self.embeddings).reshape(shape)
        unknown = real & (ids < 0)
        if not unknown.any():
            return ids, real, None
        buckets = rows["buckets"].reshape(*shape, BUCKETS)
        sketches = [samples.sequence_sketch(b[u]) for b, u in zip(buckets, unknown, strict=True)]
        return ids, real, np.array(sketches)

    def first_positions(self) -> NDArray[np.int64] | None:
        """Each token's position as the caller gave it, as [batch, length]."""
        if self.positions is None:
            return None
        given = np.asarray(
            self.positions if isinstance(self.positions, int) else self.positions.numpy()
        )
        if given.size == 1:
            given = given.reshape(1) + np.arange(self.length)
        if given.size not in (self.length, self.batch * self.length):
            return None
        return np.broadcast_to(given.reshape(-1, self.length), (self.batch, self.length))

    def starts(self, row: int, positions: NDArray[np.int64] | None) -> NDArray[Any]:
        """The columns, after the first, at which another sequence begins."""
        if self.boundaries is not None:
            columns = np.unique(self.boundaries.numpy()) - row * self.length
            return columns[(columns > 0) & (columns < self.length)]
        if self.may_be_packed and positions is not None:
            return np.flatnonzero(np.diff(positions[row]) <= 0) + 1
        return np.zeros(0, np.int64)


@dataclass
class Prefix:
    """What came before this call. With `past` None, only the history or the positions can say."""

    past: int | HostCopy | None = 0
    history: History | None = None
    latest: History | None = None  # the model's last pass
    in_doubt: bool = False  # the history may not be this call's at all
    step: int = 0


class TextFeed(Feed):
    def __init__(self, grid: Grid, text: Text, causal: bool, prefix: Prefix) -> None:
        self.grid = grid
        self.history = History()
        self.caches: list[Any] = []  # held only until the pass returns
        self.floats: Summaries | None = None
        self.source: Text | None = None  # the encoder's tokens, if this call runs the encoder
        self.memory: tuple[Summaries, Recent] | None = None  # or the encoder's result
        self.role = ""  # "encoder" or "embedding": its result is to be recognized later
        self._text, self._causal, self._prefix = text, causal, prefix

    def finish(self, output: object) -> None:
        if self.role == "encoder":
            samples.remember_encoding(self, output)
        elif self.role == "embedding":
            samples.remember_embedding(self, output)
        elif self._causal:
            for cache in self.caches + _returned_caches(output):
                remember(cache, self.history)
        self.caches = []

    def resolve(self) -> Tokens:
        text, batch = self._text, self.grid.batch
        positions = text.first_positions()
        encoder, seeds, conditions = self._encoder_side()
        before, past = self._before(seeds, positions)
        ids, real, sketches = text.read(past)
        floats = None if self.floats is None else samples.sample_sketches(self.floats, batch)
        if past and before.conditions is not None:
            conditions, floats = before.conditions, None  # an image may be passed at each step
        conditions = _sum(conditions, sketches, floats)
        table, rows = _name(text, ids, real, positions, before, self._causal, self._prefix.step)
        if self._causal:
            self.history.set(_extended(before, table, real, conditions))
        # Chains of these would otherwise reach back to the first pass.
        del self._text, self._prefix
        self.source = self.memory = self.floats = None
        tokens = Tokens(table.reshape(-1))
        if encoder is not None:
            encoder["sequence"] = table["sequence"][:, :1]
            tokens.table = np.concatenate([tokens.table, encoder.reshape(-1)])
        if conditions is not None:
            tokens.conditions = conditions[rows]
        return tokens

    def _encoder_side(self) -> tuple[Rows | None, NDArray[np.uint64], Sketches | None]:
        """The encoder's tokens, the seeds that they give the decoder, and their conditions."""
        batch, length = self.grid.batch, self.grid.encoder_length
        seeds = np.full(batch, seed_name(), np.uint64)
        table, conditions = None, None
        if self.source is not None:
            ids, real, conditions = self.source.read(0)
            table, _ = _name(self.source, ids, real, None, _fresh(seeds, 0), False, 0)
        elif self.memory is not None:
            rows, recent = self.memory[0].rows[0], self.memory[1]
            table = np.zeros((batch, length), TOKEN)
            table["flags"] = TokenFlag.PADDING
            sketches = np.zeros((batch, BUCKETS), np.float32)
            for row, found in enumerate(samples.find_encodings(rows["hash"], recent)):
                fed = None if found is None else found[0].tokens
                if found is None or fed is None:
                    sketches[row], conditions = rows["buckets"][row], sketches
                    continue
                if length and found[0].grid.length == length:
                    table[row] = fed.table[found[1] * length : (found[1] + 1) * length]
                if len(fed.conditions):
                    sketches[row], conditions = fed.conditions[found[1]], sketches
        if table is not None and length:
            for row in range(batch):
                if len(names := table["name"][row][table["flags"][row] & TokenFlag.PADDING == 0]):
                    seeds[row] = seed_name("decoder", int(names[0]))
        return table if length else None, seeds, conditions

    def _before(
        self, seeds: NDArray[np.uint64], positions: NDArray[np.int64] | None
    ) -> tuple[Held, int]:
        """What the cache held, and how many slots that was."""
        prefix, batch = self._prefix, self.grid.batch
        held = None if prefix.history is None else prefix.history.get()
        if held is not None and len(held.seeds) == 1 < batch:
            held = held.rows([0] * batch)  # a shared prefix, expanded by hand
        if held is not None and len(held.seeds) != batch:
            held = None
        past = int(prefix.past.numpy()) if isinstance(prefix.past, HostCopy) else prefix.past
        if past is None and positions is not None:
            start = int(positions[:, 0].max())
            continues = held is not None and (held.counts[:, -1] == positions[:, 0]).all()
            past = held.names.shape[1] if held is not None and continues and start else start
        elif past is None and held is not None and not prefix.in_doubt:
            past = held.names.shape[1]
        elif past is None and prefix.latest is None:
            past = 0
        if past == 0 or not self._causal:
            return _fresh(seeds, 0), 0
        if held is not None and past is not None and past <= held.names.shape[1]:
            return held._replace(names=held.names[:, :past], counts=held.counts[:, :past]), past
        # These names match only in a run that made the same passes in the same order.
        latest = None if prefix.latest is None else prefix.latest.get()
        lasts = [0] if latest is None else latest.names[:, -1].tolist()
        unknown = [
            seed_name("unknown prefix", prefix.step, row, int(seed), lasts[row % len(lasts)])
            for row, seed in enumerate(seeds)
        ]
        if past is None:
            past = 0 if latest is None or self.grid.length > 1 else int(latest.counts[:, -1].max())
        return _fresh(np.array(unknown, np.uint64), past), past


def _fresh(seeds: NDArray[np.uint64], past: int) -> Held:
    counts = np.tile(np.arange(1, past + 1, dtype=np.int32), (len(seeds), 1))
    return Held(np.zeros(counts.shape, np.uint64), counts, seeds, None)


def _name(
    text: Text,
    ids: NDArray[np.int64],
    real: NDArray[np.bool_],
    positions: NDArray[np.int64] | None,
    before: Held,
    causal: bool,
    step: int,
) -> tuple[Rows, list[int]]:
    """The tokens as [batch, length], and the batch row of each sequence."""
    table = np.zeros(ids.shape, TOKEN)
    table["flags"] = TokenFlag.PADDING
    keys = ids
    if text.types is not None:
        keys = ids + (text.types.numpy().reshape(ids.shape).astype(np.int64) << 32)
    rows: list[int] = []
    for row in range(text.batch):
        for low, high in pairwise([0, *text.starts(row, positions).tolist(), text.length]):
            columns = low + np.flatnonzero(real[row, low:high])
            words, seed = keys[row, columns].tolist(), int(before.seeds[row])
            previous = start = 0
            if low == 0 and before.names.shape[1]:
                previous, start = int(before.names[row, -1]), int(before.counts[row, -1])
            elif text.boundaries is not None and positions is not None and positions[row, low]:
                start = int(positions[row, low])  # packed after a prefix that an engine cached
                seed = seed_name("unknown prefix", step, len(rows), start)
            part = causal_tokens(words, len(rows), start, previous, seed)
            if not causal and words:
                part["name"] = names = bidirectional_names(seed, words)
                part["previous"], part["flags"] = [0, *names[:-1]], TokenFlag.BIDIRECTIONAL
            table["sequence"][row, low:high] = len(rows)
            table[row, columns] = part
            rows.append(row)
    table["id"] = ids
    table["flags"][real & (ids < 0)] |= np.uint32(TokenFlag.ANONYMOUS)
    return table, rows


def _extended(before: Held, table: Rows, real: NDArray[np.bool_], conditions: Any) -> Held:
    names = np.concatenate([before.names, table["name"]], axis=1)
    counts = np.concatenate([before.counts, (table["position"] + 1) * real], axis=1)
    if not real.all():
        filled = np.concatenate([np.ones(before.names.shape, bool), real], axis=1)
        last = np.maximum.accumulate(np.arange(filled.shape[1]) * filled, axis=1)
        names, counts = np.take_along_axis(names, last, 1), np.take_along_axis(counts, last, 1)
    return Held(names, counts, before.seeds, conditions)


def _sum(*parts: Sketches | None) -> Sketches | None:
    given = [part for part in parts if part is not None]
    return np.sum(given, axis=0, dtype=np.float32) if given else None


def _returned_caches(output: object) -> list[Any]:
    if isinstance(output, dict):
        return [
            value
            for key, value in output.items()
            if is_cache_object(value) or CACHE_NAME.search(str(key))
        ]
    return list(output[1:]) if isinstance(output, (tuple, list)) else []
