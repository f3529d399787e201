"""Turns recorded passes back into the requests, and the whole sequences, that produced them."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from layerdiff_core.format.frame import Frame
from layerdiff_core.naming import bidirectional_names, chain_names, lora_conditions, seed_name
from layerdiff_core.records import Pass, TokenFlag

NO_IDS = "they have no token ids"
NO_PREFIX = "the tokens before them were not recorded"
CONDITIONED = "they depend on more than token ids, such as an image"
HASHED = "LAYERDIFF_PRIVACY_KEY replaced their ids with hashes"

_Seeds = Mapping[int, tuple[str, str]]  # the name and path of the adapter that gives each seed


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
    """One request's steps. `prefix` is what the engine took from its cache."""

    request: str
    prefix: list[int]
    steps: list[tuple[int, ...]] = field(default_factory=list)
    causal: bool = True
    adapter: tuple[str, str] = ("", "")  # a LoRA adapter's name and path

    @property
    def ids(self) -> tuple[int, ...]:
        return (*self.prefix, *(token for step in self.steps for token in step))

    @property
    def tokens(self) -> int:
        return sum(map(len, self.steps))


class Sequence(NamedTuple):
    """What the reference is fed in one pass."""

    ids: tuple[int, ...]
    first_logits: int  # the first position whose logits are needed
    causal: bool = True
    adapter: str = ""
    adapter_path: str = ""


@dataclass
class Plan:
    scripts: list[Script]
    skipped: Counter[str]  # distinct tokens, by reason


def chunks_in(frames: Iterable[Frame]) -> list[Chunk]:
    return [c for f in frames for item in f.passes for c in chunks_of(f.stream.id, item)]


def chunks_of(stream: str, recorded: Pass) -> list[Chunk]:
    return list(chunks_by_sequence(stream, recorded).values())


def chunks_by_sequence(stream: str, recorded: Pass) -> dict[int, Chunk]:
    tokens = recorded.tokens[recorded.tokens["flags"] & TokenFlag.PADDING == 0]
    cached_ids = recorded.schedule.cached_ids if recorded.schedule else {}
    chunks = {}
    for sequence in np.unique(tokens["sequence"]).tolist():
        own = tokens[tokens["sequence"] == sequence]
        chunks[sequence] = Chunk(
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
    return chunks


def plan_replay(
    chunks: list[Chunk], known: list[Chunk] | None = None, adapters: Mapping[str, str] | None = None
) -> Plan:
    """Chunks come in each stream's order. Ranks and equal requests are replayed once.

    `known` may hold more chunks, from which the tokens before these are read.
    """
    named = {"": "", **(adapters or {})}
    seeds = {seed_name(*lora_conditions(name)): (name, path) for name, path in named.items()}
    history = _history(known or chunks, seeds)
    scripts: list[Script] = []
    continuing: dict[tuple[str, int], list[Script]] = {}  # by stream and last name
    skipped: dict[int, str] = {}
    for chunk in chunks:
        waiting = continuing.get((chunk.stream, chunk.previous)) if chunk.position else None
        found = _take(waiting, chunk.request) if waiting else None
        script = found or _start(chunk, history, seeds)
        if isinstance(script, str):
            skipped.update(dict.fromkeys(chunk.names, script))
            continue
        if not found:
            scripts.append(script)
        script.steps.append(chunk.ids)
        if script.causal:
            continuing.setdefault((chunk.stream, chunk.names[-1]), []).append(script)
    distinct = {(tuple(s.prefix), tuple(s.steps), s.causal, s.adapter): s for s in scripts}
    return Plan(list(distinct.values()), Counter(skipped.values()))


def whole_sequences(scripts: list[Script], scored: Container[int]) -> list[Sequence]:
    """The fewest sequences that hold every script. `scored` names the tokens that had logits."""
    firsts: dict[tuple[tuple[str, str], tuple[int, ...], bool], int] = {}
    for script in scripts:
        ids, seed = script.ids, seed_name(*lora_conditions(script.adapter[0]))
        names, first = chain_names(seed, ids), len(ids) - 1 if script.causal else 0
        while first > len(script.prefix) and names[first - 1] in scored:
            first -= 1
        key = script.adapter, ids, script.causal
        firsts[key] = min(first, firsts.get(key, first))
    sequences: list[Sequence] = []
    # In this order, a sequence directly follows those that begin with it.
    for (adapter, ids, causal), first in sorted(firsts.items(), reverse=True):
        longer = sequences[-1] if sequences and sequences[-1].adapter == adapter[0] else None
        if longer and causal and longer.causal and longer.ids[: len(ids)] == ids:
            sequences[-1] = longer._replace(first_logits=min(first, longer.first_logits))
        else:
            sequences.append(Sequence(ids, first, causal, *adapter))
    return sequences


def _history(chunks: list[Chunk], seeds: _Seeds) -> dict[int, tuple[int, int]]:
    """Map each token's name to the name before it and its id, where ids and a seed explain it."""
    history: dict[int, tuple[int, int]] = {}
    for chunk in sorted(chunks, key=lambda chunk: chunk.position):
        for seed in seeds if chunk.cached_ids and chunk.previous not in history else ():
            names = chain_names(seed, chunk.cached_ids)
            if names[-1] == chunk.previous:
                links = zip([seed, *names], chunk.cached_ids, strict=False)
                history.update(zip(names, links, strict=True))
        if chunk.conditioned or (chunk.position and chunk.previous not in history):
            continue
        for previous in [chunk.previous] if chunk.position else seeds:
            if tuple(chain_names(previous, chunk.ids)) == chunk.names:
                before = (previous, *chunk.names[:-1])
                history.update(zip(chunk.names, zip(before, chunk.ids, strict=True), strict=True))
    return history


def _take(waiting: list[Script], request: str) -> Script | None:
    for index, script in enumerate(waiting):
        if script.request == request:
            return waiting.pop(index)
    return None


def _start(chunk: Chunk, history: dict[int, tuple[int, int]], seeds: _Seeds) -> Script | str:
    """A new script that leads up to the chunk, or why there can be none."""
    if not chunk.has_ids:
        return NO_IDS
    if chunk.flags & TokenFlag.HASHED:
        return HASHED
    if chunk.flags & TokenFlag.BIDIRECTIONAL:
        for seed, adapter in () if chunk.conditioned else seeds.items():
            if tuple(bidirectional_names(seed, list(chunk.ids))) == chunk.names:
                return Script(chunk.request, [], causal=False, adapter=adapter)
        return CONDITIONED
    if chunk.conditioned or chunk.names[-1] not in history:
        return NO_PREFIX if chunk.position and not chunk.conditioned else CONDITIONED
    prefix, name = [], history[chunk.names[0]][0]
    while name in history:
        name, token = history[name]
        prefix.append(token)
    return Script(chunk.request, prefix[::-1], adapter=seeds[name])
