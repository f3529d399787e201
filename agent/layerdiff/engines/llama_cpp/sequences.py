"""What each of a context's sequences holds, so that every token is named by its prefix."""

import copy
import itertools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from layerdiff.capture.state.sampling import is_sampled
from layerdiff.engines.llama_cpp.channel import ENTRY, NEEDS_OUTPUT, SAME_TOKEN
from layerdiff_core.naming import bidirectional_names, chain_names, seed_name
from layerdiff_core.records import TOKEN, TokenFlag
from layerdiff_core.rows import Rows
from layerdiff_core.schedule import Schedule

_SAVED_STATES = 1024
_requests = itertools.count()


@dataclass
class History:
    """The tokens in one sequence's cache, and the request that is adding to them."""

    names: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)  # as far as ids alone explain the names
    seed: int = 0
    request: str = ""
    cached: int = 0
    sampled: bool = True
    is_answering: bool = False  # the request's prompt is complete
    verifies: bool = False  # its last batch checked a draft, so a trim does not end the request
    was_edited: bool = True  # since its last batch

    def cut(self, length: int) -> None:
        del self.names[length:], self.ids[length:]

    def condition(self, start: int, length: int, *cause: str | int) -> None:
        """Rename the tokens from `start` on, since their ids no longer explain the cache."""
        seed = seed_name(*cause, *self.names[-1:])
        self.cut(start)
        self.names += chain_names(seed, range(length - len(self.names)))

    def copy(self) -> "History":
        twin = copy.copy(self)
        twin.names, twin.ids, twin.was_edited = self.names[:], self.ids[:], True
        twin.is_answering, twin.verifies = True, False
        return twin


class Run(NamedTuple):
    """The tokens that one batch adds to one sequence, or to several at once."""

    sequences: tuple[int, ...]
    slots: list[int]  # where the program looks up whether each is sampled
    request: str
    cached: int
    cached_ids: tuple[int, ...]
    sampled: bool


class MicroBatch(NamedTuple):
    table: Rows  # TOKEN
    requests: tuple[str, ...]
    schedule: Schedule
    sampled: list[bool]


class Batch:
    """One call's tokens. llama.cpp computes them in micro-batches, perhaps in another order."""

    def __init__(self, tokens: list[tuple[int, ...]], runs: list[Run]) -> None:
        self.runs = runs
        self._tokens = tokens  # the fields of TOKEN; the sequence is the number of a run
        self._left = list(range(len(tokens)))

    def take(self, ids: list[int]) -> MicroBatch | None:
        """The next micro-batch, which has these ids. None if they do not show which it is."""
        tokens = self._tokens
        fits = {tuple(own) for own in self._splits(len(ids)) if [tokens[n][2] for n in own] == ids}
        if len({tuple(tokens[n][0] for n in own) for own in fits}) != 1:
            self._left = []
            return None
        chosen = min(fits)
        self._left = sorted(set(self._left).difference(chosen))
        table = np.array([tokens[n] for n in chosen], TOKEN)
        numbers: dict[int, int] = {}
        table["sequence"] = [numbers.setdefault(tokens[n][4], len(numbers)) for n in chosen]
        runs = [self.runs[number] for number in numbers]
        starts = {(tokens[n][4], tokens[n][3]) for n in chosen}
        schedule = Schedule(
            batch_size=len(runs),
            batch_tokens=len(ids),
            slots=tuple(run.sequences[0] for run in runs),
            cached=tuple(run.cached for run in runs),
            cached_ids={
                own: self.runs[number].cached_ids
                for number, own in numbers.items()
                if self.runs[number].cached_ids and (number, self.runs[number].cached) in starts
            },
        )
        requests = tuple(run.request for run in runs)
        return MicroBatch(table, requests, schedule, [run.sampled for run in runs])

    def _splits(self, size: int) -> Iterator[list[int]]:
        """The ways in which llama.cpp cuts off so many tokens. Its cache decides among them."""
        yield self._left[:size]
        queues: dict[int, list[int]] = {}
        for token in self._left:
            queues.setdefault(self._tokens[token][4], []).append(token)
        # It may take equally many from one sequence, from all, or from those numbered in a row.
        order = list(queues)
        in_a_row = order[:1]
        for run in order[1:]:
            if self.runs[run].sequences[0] == self.runs[in_a_row[-1]].sequences[0] + 1:
                in_a_row.append(run)
        for runs in (order[:1], order, in_a_row) if order else ():
            yield [token for run in runs for token in queues[run][: size // len(runs)]]


class Sequences:
    """Follows one context's batches and the changes to its cache."""

    def __init__(self, saved: dict[int, History]) -> None:
        self.adapters: dict[str, float] = {}  # the scale of each LoRA adapter
        self._histories: dict[int, History] = {}
        self._saved = saved  # by a digest of the state's bytes; contexts share them

    def feed(self, data: bytes, both_ways: bool, share: float) -> Batch:
        fed: list[tuple[int, int, bool, list[tuple[int, int]]]] = []
        for token, position, sequence, flags, slot in np.frombuffer(data, ENTRY).tolist():
            if not flags & SAME_TOKEN:
                fed.append((token, position, bool(flags & NEEDS_OUTPUT), []))
            fed[-1][3].append((sequence, slot))
        # A run ends where a sequence's positions jump, or where it shares tokens with others.
        groups: list[list[int]] = []
        latest: dict[int, list[int]] = {}
        for number, (_, position, _, owners) in enumerate(fed):
            group = latest.get(owners[0][0])
            if not group or fed[group[-1]][1] != position - 1 or fed[group[-1]][3] != owners:
                groups.append(group := [])
            group.append(number)
            latest.update((sequence, group) for sequence, _ in owners)
        tokens: list[tuple[int, ...]] = [()] * len(fed)
        runs: list[Run] = []
        for group in groups:
            ids, positions, outputs, (owners, *_) = map(
                list, zip(*(fed[n] for n in group), strict=True)
            )
            run, names, previous = self._extend(
                owners, ids, positions[0], outputs, both_ways, share
            )
            is_decode = len(ids) == 1 and positions[0] > run.cached
            flags = TokenFlag.BIDIRECTIONAL if both_ways else TokenFlag.DECODE * is_decode
            for number, *token in zip(
                group, names, [previous, *names], ids, positions, strict=False
            ):
                tokens[number] = (*token, len(runs), flags)
            runs.append(run)
        return Batch(tokens, runs)

    def remove(self, sequence: int, start: int, stop: int) -> None:
        for history in self._chosen(sequence):
            start, length = max(start, 0), len(history.names)
            if stop < 0 or stop >= length:
                # A server trims before each chunk of a prompt, and then removes nothing.
                history.is_answering |= start < length
                history.cut(start)
            elif start < stop:
                history.condition(start, length, "removed", start, stop)
            history.was_edited = True

    def move(self, sequence: int, start: int, stop: int, by: int) -> None:
        """A shifted cache holds other values than its tokens would give if they were fed again."""
        for history in self._chosen(sequence):
            first = max(start + min(by, 0), 0) if by else max(start, 0)
            history.condition(first, len(history.names) + max(by, 0), "moved", start, stop, by)
            history.was_edited = False  # the request goes on

    def copy(self, source: int, start: int, stop: int, target: int) -> None:
        if source != target:
            known = self._histories.get(source, History()).copy()
            known.cut(stop if stop >= 0 else len(known.names))
            self._histories[target] = known if start <= 0 else History()

    def keep(self, sequence: int) -> None:
        self._histories = {n: own for n, own in self._histories.items() if n == sequence}

    def save(self, sequence: int, key: int) -> None:
        if key and sequence in self._histories:
            self._saved.pop(key, None)
            self._saved[key] = self._histories[sequence].copy()
            if len(self._saved) > _SAVED_STATES:
                del self._saved[next(iter(self._saved))]

    def restore(self, sequence: int, key: int) -> None:
        self._histories[sequence] = self._saved.get(key, History()).copy()

    def load(self, sequence: int, ids: list[int]) -> None:
        seed = self._seed()
        self._histories[sequence] = History(chain_names(seed, ids), ids, seed, is_answering=True)

    def forget(self) -> None:
        self._histories = {}

    def _chosen(self, sequence: int) -> list[History]:
        return [own for number, own in self._histories.items() if sequence in (-1, number)]

    def _seed(self) -> int:
        used = sorted((name, scale) for name, scale in self.adapters.items() if scale)
        conditions = [("lora", name, *[str(scale)] * (scale != 1)) for name, scale in used]
        return seed_name(*itertools.chain(*conditions))

    def _extend(
        self,
        owners: list[tuple[int, int]],
        ids: list[int],
        start: int,
        outputs: list[bool],
        both_ways: bool,
        share: float,
    ) -> tuple[Run, list[int], int]:
        """Add tokens to their sequences. Return their names, and that of the token before."""
        history, *others = (self._histories.setdefault(n, History()) for n, _ in owners)
        seed, start = self._seed(), max(start, 0)
        history.cut(start)
        differ = any(other.names[:start][-1:] != history.names[-1:] for other in others)
        if len(history.names) < start or differ:
            history.condition(0, start, secrets.token_hex(8))
        elif start and seed != history.seed:
            history.condition(start - 1, start, "adapters changed", seed)
        previous, is_plain = history.names[-1] if start else 0, len(history.ids) == start
        if both_ways:
            names = bidirectional_names(previous or seed, ids)
        elif ids[0] < 0:  # embeddings, such as an image's
            names = chain_names(seed_name(secrets.token_hex(8)), ids)
        else:
            names = chain_names(previous or seed, ids)

        # llama.cpp has no requests. One begins with a prompt, or with a cache that was edited.
        follows_edit = history.was_edited and not history.verifies
        begins = not start or not history.request
        begins |= history.is_answering and (follows_edit or not all(outputs))
        cached_ids = tuple(history.ids) if begins and is_plain else ()
        if begins:
            history.request, history.cached = f"request-{next(_requests)}", start
            history.sampled, history.is_answering = is_sampled(history.ids + ids, share), False
        history.verifies = not begins and len(ids) > 1 and all(outputs)
        history.is_answering |= outputs[-1]
        history.names += names
        history.ids += ids if is_plain and ids[0] >= 0 else []
        history.seed, history.was_edited = seed, False
        for sequence, _ in owners[1:]:
            self._histories[sequence] = history.copy()
            self._histories[sequence].was_edited = False
        sequences, slots = zip(*owners, strict=True)
        run = Run(
            sequences, list(slots), history.request, history.cached, cached_ids, history.sampled
        )
        return run, names, previous
