"""A batch of tokens as the caller gave it, and its names given what came before."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.model.adapter import Feed, HostCopy, causal_tokens
from layerdiff.engines.default import samples
from layerdiff.engines.default.history import Held
from layerdiff.engines.default.samples import Sketches, Summaries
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
    mask_may_mark_padding: bool = False  # its name does not say what a 1 means
    positions: HostCopy | int | None = None
    boundaries: HostCopy | None = None  # cumulative lengths of packed sequences
    may_be_packed: bool = False
    types: HostCopy | None = None

    def read(self, past: int) -> tuple[NDArray[np.int64], NDArray[np.bool_], Sketches | None]:
        """Ids (-1 where unknown), which are not padding, and a sketch of the unknown ones."""
        shape = (self.batch, self.length)
        real = np.ones(shape, bool)
        if self.mask is not None:
            values = self.mask.numpy()
            mask = values != 0
            # It is added to scores, or a row with no padding shows what 0 means.
            if (values < 0).any() or (self.mask_may_mark_padding and not mask.any(axis=1).all()):
                mask = ~mask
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
            return np.extract((columns > 0) & (columns < self.length), columns)
        if self.may_be_packed and positions is not None:
            return np.flatnonzero(np.diff(positions[row]) <= 0) + 1
        if positions is not None and self.mask is not None and self.mask.numpy().all():
            # Such a mask tells the model that this is one sequence. The positions know better.
            return np.flatnonzero((positions[row, 1:] == 0) & (positions[row, :-1] > 0)) + 1
        return np.zeros(0, np.int64)


def fresh(seeds: NDArray[np.uint64], past: int) -> Held:
    counts = np.tile(np.arange(1, past + 1, dtype=np.int32), (len(seeds), 1))
    return Held(np.zeros(counts.shape, np.uint64), counts, seeds, None)


def name_tokens(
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


def extended(before: Held, table: Rows, real: NDArray[np.bool_], conditions: Any) -> Held:
    names = np.concatenate([before.names, table["name"]], axis=1)
    counts = np.concatenate([before.counts, (table["position"] + 1) * real], axis=1)
    if not real.all():
        filled = np.concatenate([np.ones(before.names.shape, bool), real], axis=1)
        last = np.maximum.accumulate(np.arange(filled.shape[1]) * filled, axis=1)
        names, counts = np.take_along_axis(names, last, 1), np.take_along_axis(counts, last, 1)
    return Held(names, counts, before.seeds, conditions)
