"""The shortest rule that separates a culprit's bad rows from its good ones."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.frame import StreamInfo
from layerdiff_core.records import TokenFlag
from layerdiff_server.analysis.align.blocks import Flags
from layerdiff_server.analysis.align.occurrences import TokenOccurrence
from layerdiff_server.analysis.read.run_index import PassRef, RunIndex

_CHANCE = 0.02  # that bad rows with nothing in common get a rule
_CHANCE_OF_PASSES = 0.12  # the requests of one pass are not independent
_COVERED = 0.95  # of the bad rows
_SEPARATES = 0.9  # of the rows that a rule covers are bad


class _Fact(NamedTuple):
    name: str
    scope: str  # it holds for a whole "pass" or "request", or changes "within" a request
    more: str = ""  # the words for each form of rule, if it has that form
    fewer: str = ""
    equal: Callable[[Any], str] | None = None


# In order of preference, among rules that separate equally well.
_FACTS = (
    _Fact("replica", "pass", equal="on {}".format),
    _Fact("host", "pass", equal="on host {}".format),
    _Fact("rank", "pass", equal="on rank {}".format),
    _Fact("hit", "request", equal=lambda yes: f"{'after' if yes else 'without'} a cache hit"),
    _Fact("graph", "pass", equal=lambda yes: "in graph replays" if yes else "in eager passes"),
    _Fact("batch", "pass", "in batches of more than {}", "in batches of fewer than {}"),
    _Fact("decode", "within", equal=lambda yes: "in decode" if yes else "in prefill"),
    _Fact("later", "within", equal=lambda yes: f"{'in' if yes else 'outside'} a later chunk"),
    _Fact("slot", "request", "in batch slots above {}", "", "in batch slot {}".format),
    _Fact("batch", "pass", equal="in batches of {}".format),
    _Fact("tokens", "pass", "in passes of more than {} tokens", "in passes of under {} tokens"),
    _Fact("cached", "request", "after a cache hit of more than {} tokens"),
    _Fact("position", "within", "after position {}", "before position {}"),
    _Fact("length", "within", "in sequences of more than {} tokens", "in sequences of under {}"),
)


class _Rule(NamedTuple):
    words: str
    covers: Flags
    scope: str


class RowFacts:
    """What the engine knew of some rows."""

    def __init__(self, run: RunIndex, occurrences: list[TokenOccurrence]) -> None:
        by_pass: dict[PassRef, dict[str, NDArray[Any]]] = {}
        slots: dict[PassRef, list[tuple[int, int]]] = {}
        for row, occurrence in enumerate(occurrences):
            slots.setdefault(occurrence.ref, []).append((row, occurrence.parts[0][1]))
        rows = np.argsort([row for own in slots.values() for row, _ in own])
        for number, (ref, own) in enumerate(slots.items()):
            facts = _facts_of(ref, run.streams[ref.frame.stream], [slot for _, slot in own])
            by_pass[ref] = facts | {"pass": np.full(len(own), number)}
        self.columns = {
            name: np.concatenate([facts[name] for facts in by_pass.values()])[rows]
            for name in next(iter(by_pass.values()))
        }


def find_trigger(facts: RowFacts, others: RowFacts, bad: Flags) -> str | None:
    """`others` differs from `facts` in rows where either of two copies may be the wrong one."""
    within, words = np.ones(len(bad), bool), list[str]()
    while len(words) < 2 and bad[within].mean() < _SEPARATES:
        rules = list(_rules(facts, others, bad, within))
        sound = (r for r in rules if _is_no_accident(r, facts, bad, within, len(rules)))
        best = min(sound, key=lambda rule: (rule.covers != bad).sum(), default=None)
        if best is None:
            break
        within, words = best.covers, [*words, best.words]
    if not words:
        return None
    return (
        f"Only {' and '.join(words)}: {bad[within].sum():,} of {within.sum():,} such rows are "
        f"wrong, and {bad[~within].sum():,} of the other {(~within).sum():,}."
    )


def replica_name(stream: StreamInfo) -> str:
    host = f" on {stream.host}" if stream.host else ""
    rank = f" (rank {stream.rank})" if stream.world_size > 1 else ""
    return f"process {stream.pid or stream.id[:8]}{host}{rank}"


def _rules(facts: RowFacts, others: RowFacts, bad: Flags, within: Flags) -> Iterator[_Rule]:
    bad, good = bad & within, ~bad & within
    for fact in _FACTS:
        a, b = facts.columns[fact.name], others.columns[fact.name]
        found: list[tuple[str, Flags]] = []
        for words, sign in ((fact.more, 1), (fact.fewer, -1)):
            if words:
                values = np.maximum(sign * a, sign * b)
                edge = np.sort(values[bad])[int(bad.sum() * (1 - _COVERED))]
                below = values[good & (values < edge)]
                if len(below):
                    found.append((words.format(sign * below.max()), values > below.max()))
        if fact.equal:
            values, counts = np.unique(np.concatenate([a[bad], b[bad]]), return_counts=True)
            for value in values[np.argsort(-counts)[:2]].tolist():
                found.append((fact.equal(value), (a == value) | (b == value)))
        for words, covers in found:
            if covers[bad].mean() >= _COVERED and not covers[good].all():
                yield _Rule(words, covers & within, fact.scope)


def _is_no_accident(rule: _Rule, facts: RowFacts, bad: Flags, within: Flags, tried: int) -> bool:
    def chance(units: NDArray[Any]) -> float:
        """That as many units as are bad, drawn at random, all fall under the rule."""
        total, covered, hit = (
            len(np.unique(units[rows])) for rows in (within, rule.covers, rule.covers & bad)
        )
        return math.prod((covered - n) / (total - n) for n in range(hit))

    requests = np.unique(facts.columns["request"], return_inverse=True)[1]
    limit = _CHANCE / tried
    if rule.scope == "within" and bad[rule.covers].mean() >= _SEPARATES:
        # One request is no evidence about the others.
        is_repeated = len(np.unique(requests[bad])) > 1 or not requests.any()
        return is_repeated and chance(np.arange(len(bad))) < limit
    is_apart = rule.scope != "pass" or chance(facts.columns["pass"]) < _CHANCE_OF_PASSES
    return is_apart and chance(requests) < limit


def _facts_of(ref: PassRef, stream: StreamInfo, slots: list[int]) -> dict[str, NDArray[Any]]:
    real = ref.tokens[ref.tokens["flags"] & int(TokenFlag.PADDING) == 0]
    tokens, schedule = ref.tokens[slots], ref.schedule
    sequences, numbers = np.unique(real["sequence"], return_inverse=True)
    first, last = np.full(len(sequences), 1 << 30), np.zeros(len(sequences), int)
    np.minimum.at(first, numbers, real["position"])
    np.maximum.at(last, numbers, real["position"])
    own, sequence = np.searchsorted(sequences, tokens["sequence"]), tokens["sequence"].astype(int)
    cached = np.array(schedule.cached)[sequence] if schedule and schedule.cached else 0 * sequence
    decode = tokens["flags"] & int(TokenFlag.DECODE) != 0
    of_pass = {
        "replica": replica_name(stream),
        "host": stream.host,
        "rank": ref.rank,
        "graph": bool(schedule and schedule.graph),
        "batch": (schedule and schedule.batch_size) or len(sequences),
        "tokens": (schedule and schedule.batch_tokens) or len(real),
    }
    return {name: np.full(len(slots), value) for name, value in of_pass.items()} | {
        "request": np.array([f"{stream.id} {ref.request_of(n)}" for n in sequence.tolist()]),
        "slot": np.array(schedule.slots)[sequence] if schedule and schedule.slots else sequence,
        "hit": cached > 0,
        "cached": cached,
        "decode": decode,
        "later": ~decode & (first[own] > cached),
        "position": tokens["position"].astype(int),
        "length": last[own] + 1,
    }
