"""Ties a batch of tokens to its cache, its encoder and its images."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.model.adapter import Feed, HostCopy, Tokens
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.state import control
from layerdiff.capture.state.sampling import is_sampled
from layerdiff.engines.default import samples
from layerdiff.engines.default.history import Held, History, is_cache_object, remember
from layerdiff.engines.default.samples import Sketches, Summaries
from layerdiff.engines.default.text import Recent, Text, extended, fresh, name_tokens
from layerdiff.engines.default.traits import CACHE_NAME
from layerdiff_core.naming import seed_name
from layerdiff_core.records import TOKEN, TokenFlag
from layerdiff_core.rows import BUCKETS, Rows

# What rows depend on beside their tokens, such as an adapter that replay applies.
given_conditions: ContextVar[tuple[str, ...]] = ContextVar("layerdiff_conditions", default=())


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
        self.caches: Callable[[], list[Any]] = list  # asked, and let go, when the pass returns
        self.floats: Summaries | None = None
        self.source: Text | None = None  # the encoder's tokens, if this call runs the encoder
        self.memory: tuple[Summaries, Recent] | None = None  # or the encoder's result
        self.role = ""  # "encoder" or "embedding": its result is to be recognized later
        self._text, self._causal, self._prefix = text, causal, prefix
        self._conditions = given_conditions.get()
        self._share = control.current().sample
        if prefix.history is not None and grid.length == 1:
            self.history.lineage = prefix.history.lineage

    def guess(self) -> Tokens:
        return replace(super().guess(), sampled=self.history.lineage.of(self.grid))

    def finish(self, output: object) -> None:
        if self.role == "encoder":
            samples.remember_encoding(self, output)
        elif self.role == "embedding":
            samples.remember_embedding(self, output)
        elif self._causal:
            for cache in self.caches() + _returned_caches(output):
                remember(cache, self.history)
        self.caches = list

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
        table, rows = name_tokens(
            text, ids, real, positions, before, self._causal, self._prefix.step
        )
        sampled = self._sampled(table, rows, before, encoder)
        by_row = None if sampled is None else sampled[table["sequence"][:, -1]]
        if self._causal:
            self.history.set(extended(before, table, real, conditions)._replace(sampled=by_row))
            self.history.lineage.sampled = by_row
        # Chains of these would otherwise reach back to the first pass.
        del self._text, self._prefix
        self.source = self.memory = self.floats = None
        tokens = Tokens(table.reshape(-1), sampled=sampled)
        if encoder is not None:
            encoder["sequence"] = table["sequence"][:, :1]
            tokens.table = np.concatenate([tokens.table, encoder.reshape(-1)])
        if conditions is not None:
            tokens.conditions = conditions[rows]
        return tokens

    def _sampled(
        self, table: Rows, rows: list[int], before: Held, encoder: Rows | None
    ) -> NDArray[np.bool_] | None:
        """A request is drawn by the tokens of its first pass, and its later passes follow."""
        if self._share >= 1 and before.sampled is None:
            return None
        sampled = np.ones(len(rows), bool)
        for sequence, row in enumerate(rows):
            has_past = before.names.shape[1] and before.names[row, -1]
            if has_past and table["sequence"][row, 0] == sequence:
                sampled[sequence] = before.sampled is None or before.sampled[row]
                continue
            own = table["sequence"][row] == sequence
            prompt = table[row][own] if encoder is None else encoder[row]
            ids = prompt["id"][prompt["flags"] & TokenFlag.PADDING == 0]
            sampled[sequence] = is_sampled(ids.tolist(), self._share)
        return sampled

    def _encoder_side(self) -> tuple[Rows | None, NDArray[np.uint64], Sketches | None]:
        """The encoder's tokens, the seeds that they give the decoder, and their conditions."""
        batch, length = self.grid.batch, self.grid.encoder_length
        seeds = np.full(batch, seed_name(*self._conditions), np.uint64)
        table, conditions = None, None
        if self.source is not None:
            ids, real, conditions = self.source.read(0)
            table, _ = name_tokens(self.source, ids, real, None, fresh(seeds, 0), False, 0)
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
            return fresh(seeds, 0), 0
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
        return fresh(np.array(unknown, np.uint64), past), past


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
