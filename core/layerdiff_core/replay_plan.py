"""Turns recorded passes back into the sequences, and the steps, that produced them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from layerdiff_core.naming import bidirectional_names, chain_names, seed_name
from layerdiff_core.records import Pass, TokenFlag

NO_IDS = "they have no token ids"
NO_PREFIX = "the tokens before them were not recorded"
CONDITIONED = "they depend on more than token ids, such as an image or a LoRA adapter"
HASHED = "LAYERDIFF_PRIVACY_KEY replaced their ids with hashes"


class Chunk(NamedTuple):
    """The tokens of one sequence in one pass."""

    stream: str
    request: str
    previous: int
    position: int
    names: tuple[int, ...]
    ids: tuple[int, ...]
    flags: int
    conditioned: bool
    cached_ids: tuple[int, ...] = ()  # the tokens before it, if they came from a prefix cache

    @property
    def has_ids(self) -> bool:
        return not self.flags & TokenFlag.ANONYMOUS


@dataclass
class Script:
    """One sequence to feed. `prefix` is what the engine took from its cache."""

    request: str
    prefix: list[int]
    steps: list[tuple[int, ...]] = field(default_factory=list)
    causal: bool = True

    @property
    def tokens(self) -> int:
        return sum(map(len, self.steps))


@dataclass
class Plan:
    scripts: list[Script]
    skipped: Counter[str]  # distinct tokens, by reason


def chunks_of(stream: str, recorded: Pass) -> list[Chunk]:
    tokens = recorded.tokens[recorded.tokens["flags"] & TokenFlag.PADDING == 0]
    cached_ids = recorded.schedule.cached_ids if recorded.schedule else {}
    chunks = []
    for sequence in np.unique(tokens["sequence"]).tolist():
        own = tokens[tokens["sequence"] == sequence]
        chunks.append(
            Chunk(
                stream=stream,
                request=recorded.requests[sequence] if recorded.requests else "",
                previous=int(own["previous"][0]),
                position=int(own["position"][0]),
                names=tuple(own["name"].tolist()),
                ids=tuple(own["id"].tolist()),
                flags=int(np.bitwise_or.reduce(own["flags"])),
                conditioned=bool(len(recorded.conditions)),
                cached_ids=cached_ids.get(sequence, ()),
            )
        )
    return chunks


def plan_replay(chunks: list[Chunk], known: list[Chunk] | None = None) -> Plan:
    """Chunks come in each stream's order. Ranks and equal requests are replayed once.

    `known` may hold more chunks, from which the tokens before these are read.
    """
    history = _history(known or chunks)
    scripts: list[Script] = []
    continuing: dict[tuple[str, int], list[Script]] = {}  # by stream and last name
    skipped: dict[int, str] = {}
    for chunk in chunks:
        waiting = continuing.get((chunk.stream, chunk.previous)) if chunk.position else None
        found = _take(waiting, chunk.request) if waiting else None
        script = found or _start(chunk, history)
        if isinstance(script, str):
            skipped.update(dict.fromkeys(chunk.names, script))
            continue
        if not found:
            scripts.append(script)
        script.steps.append(chunk.ids)
        if script.causal:
            continuing.setdefault((chunk.stream, chunk.names[-1]), []).append(script)
    distinct = {(tuple(s.prefix), tuple(s.steps), s.causal): s for s in scripts}
    return Plan(list(distinct.values()), Counter(skipped.values()))


def _history(chunks: list[Chunk]) -> dict[int, tuple[int, int]]:
    """The name before each name, and its token id, for all that plain token ids explain."""
    history: dict[int, tuple[int, int]] = {}
    seed = seed_name()
    for chunk in sorted(chunks, key=lambda chunk: chunk.position):
        previous = chunk.previous if chunk.position else seed
        if chunk.cached_ids and previous not in history:
            names = chain_names(seed, chunk.cached_ids)
            links = zip([seed, *names], chunk.cached_ids, strict=False)
            history.update(zip(names, links, strict=True))
        if chunk.conditioned or (previous != seed and previous not in history):
            continue
        if tuple(chain_names(previous, chunk.ids)) == chunk.names:
            before = (previous, *chunk.names[:-1])
            history.update(zip(chunk.names, zip(before, chunk.ids, strict=True), strict=True))
    return history


def _take(waiting: list[Script], request: str) -> Script | None:
    for index, script in enumerate(waiting):
        if script.request == request:
            return waiting.pop(index)
    return None


def _start(chunk: Chunk, history: dict[int, tuple[int, int]]) -> Script | str:
    """A new script that leads up to the chunk, or why there can be none."""
    if not chunk.has_ids:
        return NO_IDS
    if chunk.flags & TokenFlag.HASHED:
        return HASHED
    if chunk.flags & TokenFlag.BIDIRECTIONAL:
        plain = tuple(bidirectional_names(seed_name(), list(chunk.ids))) == chunk.names
        if plain and not chunk.conditioned:
            return Script(chunk.request, [], causal=False)
        return CONDITIONED
    if chunk.conditioned or chunk.names[-1] not in history:
        return NO_PREFIX if chunk.position and not chunk.conditioned else CONDITIONED
    prefix, name = [], chunk.previous
    while name in history:
        name, token = history[name]
        prefix.append(token)
    return Script(chunk.request, prefix[::-1])
