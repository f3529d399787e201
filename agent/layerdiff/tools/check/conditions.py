"""The states that the engine was seen in, and the one that a culprit needs."""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff.tools.check.scenarios import BOUNDARIES
from layerdiff.tools.check.served import Row, Served
from layerdiff_core.models.report import Condition

Flags = NDArray[np.bool_]

_COVERED = 0.9  # of a culprit's wrong rows
_CONTRAST = 10  # how much likelier a row must be wrong with the condition than without it
_FEWEST_OUTSIDE = 16  # rows without the condition, to show that it is needed
_ALWAYS_LISTED = 2048  # longer contexts are listed only if they were seen
_COUNTS = ("position", "batch", "length")
_FLAGS = ("decode", "mixed", "later", "chunked", "hit", "after_cancel", "reused", "moved")
_FACTS = np.dtype([(name, "<i4") for name in _COUNTS] + [(name, "?") for name in _FLAGS])


class _Kind(NamedTuple):
    name: str
    description: str
    holds: Callable[[Any], Flags]


class Need(NamedTuple):
    """The condition under which a fault shows."""

    name: str
    trigger: str  # a sentence, with counts
    wrong: list[Row]  # the wrong rows that meet it


class Conditions:
    def __init__(self, requests: list[Served], compared: list[Row], window: int | None) -> None:
        self._reused, self._after_cancel = _slot_histories(requests)
        self._compared = self._facts(compared)
        self._kinds = list(_kinds(int(self._compared["position"].max(initial=0)), window))

    def listed(self, wrong: list[Row]) -> list[Condition]:
        facts = self._facts(wrong)
        return [
            Condition(
                name=kind.name,
                description=kind.description,
                tokens=int(kind.holds(self._compared).sum()),
                tokens_wrong=int(kind.holds(facts).sum()),
            )
            for kind in self._kinds
        ]

    def needed(self, right: list[Row], wrong: list[Row]) -> Need | None:
        """The narrowest condition that holds for the wrong rows, if those without it are right."""
        good, bad, found = self._facts(right), self._facts(wrong), []
        for kind in self._kinds if wrong else ():
            meets = kind.holds(bad)
            hits, misses = int(meets.sum()), int((~meets).sum())
            inside = hits + int(kind.holds(good).sum())
            outside = len(right) + len(wrong) - inside
            # Without the condition, far fewer rows must be wrong than its own rate would give.
            is_needed = hits * outside >= _CONTRAST * max(misses, 0.5) * inside
            if hits >= _COVERED * len(wrong) and outside >= _FEWEST_OUTSIDE and is_needed:
                trigger = (
                    f"Only {kind.description}: {hits:,} of {inside:,} such rows are wrong, and "
                    f"{misses:,} of the other {outside:,}."
                )
                found.append((inside, Need(kind.name, trigger, list(compress(wrong, meets)))))
        return min(found, key=lambda each: each[0])[1] if found else None

    def _facts(self, rows: list[Row]) -> NDArray[np.void]:
        listed = [
            (
                position,
                step.batch,
                step.start + step.tokens,
                step.is_decode,
                step.is_mixed,
                not step.is_decode and step.start > served.cached,
                step.start > served.cached
                and len(served.steps) > 1
                and not served.steps[1].is_decode,
                served.cached > 0,
                served in self._after_cancel,
                served in self._reused,
                step.slot != served.steps[0].slot,
            )
            for served, step, position in rows
        ]
        return np.array(listed, _FACTS)


def _slot_histories(requests: list[Served]) -> tuple[set[Served], set[Served]]:
    """The requests that began in a slot that another had left, and those next after a cancel."""
    reused, after_cancel = set(), set()
    first_use: dict[tuple[str, int], int] = {}
    for served in requests:
        for step in served.steps:
            key = served.stream, step.slot
            first_use[key] = min(first_use.get(key, step.number), step.number)
    for served in requests:
        first, exchange = served.steps[0], served.exchange
        if first_use[served.stream, first.slot] < first.number:
            reused.add(served)
        if exchange and exchange.answer.was_cancelled:
            is_cut_short = len(served.ids) < len(exchange.ids) + exchange.request.max_tokens - 1
            later = (e for e in requests if e.stream == served.stream and e.exchange)
            following = (e for e in later if e.steps[0].number > served.steps[-1].number)
            if is_cut_short and (new := next(following, None)):
                after_cancel.add(new)
    return reused, after_cancel


def _kinds(longest: int, window: int | None) -> Iterator[_Kind]:
    yield _Kind("alone", "with no other request in the pass", lambda f: f["batch"] == 1)
    for size in (2, 4, 8, 16, 32, 64):
        words = f"in batches of {size} or more requests"
        yield _Kind(f"batch_of_{size}", words, _at_least("batch", size))
    yield _Kind("prefill", "in prefill", lambda f: ~f["decode"])
    yield _Kind("decode", "in decode", lambda f: f["decode"])
    yield _Kind(
        "mixed_prefill_decode", "in passes that mix prefill and decode", lambda f: f["mixed"]
    )
    yield _Kind("later_chunk", "in a prompt's chunks after the first", lambda f: f["later"])
    yield _Kind("after_later_chunk", "from a prompt's second chunk on", lambda f: f["chunked"])
    yield _Kind("cache_hit", "after a hit in the prefix cache", lambda f: f["hit"])
    yield _Kind(
        "block_boundary",
        f"in steps that end within one token of a multiple of {BOUNDARIES[0]}",
        lambda f: ((f["length"] + 1) % BOUNDARIES[0] <= 2) & (f["length"] > 1),
    )
    if window:
        words = f"beyond the attention window of {window:,} tokens"
        yield _Kind("beyond_window", words, _at_least("position", window))
    for start in (1 << power for power in range(6, max(longest, _ALWAYS_LISTED).bit_length())):
        words = f"from position {start:,} on"
        yield _Kind(f"long_context_{start}", words, _at_least("position", start))
    yield _Kind(
        "reused_slot", "in a batch slot that another request had left", lambda f: f["reused"]
    )
    yield _Kind(
        "reused_slot_after_cancel",
        "in the request that follows a cancelled one",
        lambda f: f["after_cancel"],
    )
    yield _Kind("moved_slot", "after a request moved to another batch slot", lambda f: f["moved"])


def _at_least(fact: str, least: int) -> Callable[[Any], Flags]:
    return lambda facts: facts[fact] >= least
