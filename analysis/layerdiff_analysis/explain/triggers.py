"""The shortest rule that separates a culprit's bad rows from its good ones."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.blocks import Flags
from layerdiff_analysis.read.schedules import Facts

_CHANCE = 0.02  # that bad rows with nothing in common get a rule
_CHANCE_OF_PASSES = 0.12  # the requests of one pass are not independent
_COVERED = 0.95  # of the bad rows
_SEPARATES = 0.9  # of the rows that a rule covers are bad
_MOST_VALUES = 64  # of one fact, that conditions are made from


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


class Condition(NamedTuple):
    words: str
    holds: Flags
    has_plainer_side: bool  # the rows that do not meet it have the plainer schedule
    is_two_sided: bool = False  # it has one other value, so either could be the faulty one


def conditions(facts: Facts, among: Flags) -> Iterator[Condition]:
    """Those that can set apart the copies of one token, with the values seen `among` some rows."""
    for fact in (fact for fact in _FACTS if fact.name != "position"):
        column = facts[fact.name]
        values, counts = np.unique(column[among], return_counts=True)
        if len(values) < 2:
            continue
        for value in values[: -1 : -(-len(values) // _MOST_VALUES)].tolist() if fact.more else ():
            yield Condition(fact.more.format(value), column > value, True)
        if fact.equal and column.dtype == bool:
            yield Condition(fact.equal(True), column, True)
        elif fact.equal:
            for value in values[np.argsort(-counts)[:_MOST_VALUES]].tolist():
                yield Condition(fact.equal(value), column == value, False, len(values) == 2)


def find_trigger(facts: Facts, bad: Flags) -> str | None:
    within, words = np.ones(len(bad), bool), list[str]()
    while len(words) < 2 and bad[within].mean() < _SEPARATES:
        rules = list(_rules(facts, bad, within))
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


def _rules(facts: Facts, bad: Flags, within: Flags) -> Iterator[_Rule]:
    bad, good = bad & within, ~bad & within
    for fact in _FACTS:
        column = facts[fact.name]
        found: list[tuple[str, Flags]] = []
        for words, sign in ((fact.more, 1), (fact.fewer, -1)):
            if words:
                values = sign * column
                edge = np.sort(values[bad])[int(bad.sum() * (1 - _COVERED))]
                below = values[good & (values < edge)]
                if len(below):
                    found.append((words.format(sign * below.max()), values > below.max()))
        if fact.equal:
            values, counts = np.unique(column[bad], return_counts=True)
            for value in values[np.argsort(-counts)[:2]].tolist():
                found.append((fact.equal(value), column == value))
        for words, covers in found:
            if covers[bad].mean() >= _COVERED and not covers[good].all():
                yield _Rule(words, covers & within, fact.scope)


def _is_no_accident(rule: _Rule, facts: Facts, bad: Flags, within: Flags, tried: int) -> bool:
    def chance(units: NDArray[Any]) -> float:
        """The chance that the bad units would all meet the rule if they were random."""
        total, covered, hit = (
            len(np.unique(units[rows])) for rows in (within, rule.covers, rule.covers & bad)
        )
        return math.prod((covered - n) / (total - n) for n in range(hit))

    requests = np.unique(facts["request"], return_inverse=True)[1]
    limit = _CHANCE / tried
    if rule.scope == "within" and bad[rule.covers].mean() >= _SEPARATES:
        # Require two bad requests, since one shows nothing about the others.
        is_repeated = len(np.unique(requests[bad])) > 1 or not requests.any()
        return is_repeated and chance(np.arange(len(bad))) < limit
    is_apart = rule.scope != "pass" or chance(facts["pass"]) < _CHANCE_OF_PASSES
    return is_apart and chance(requests) < limit
