"""Each time that a token went through a model, looked up by the hash of its prefix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.grouping import ordinals, run_starts
from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import Rows

# Casts move a condition by a few percent. Unrelated inputs are about 1.4 apart.
CONDITION_TOLERANCE = 0.25
_SURELY_SAME = 0.05
_SPREAD = 0x9E3779B97F4A7C15
_ENTRY = np.dtype(
    [("prefix", "u8"), ("ordinal", "i4"), ("ref", "i4"), ("slot", "i4"), ("tensors_seen", "i4")]
)


@dataclass(eq=False, slots=True)
class TokenOccurrence:
    """Made anew at each look-up. Only `number` tells whether two are the same."""

    number: int  # in its `Occurrences`
    prefix_hash: int  # with the condition mixed in
    ordinal: int  # among its rank's occurrences of that prefix
    parts: list[tuple[PassRef, int]]  # (pass, token's index); several if the step was cut up
    tensors_seen: int

    @property
    def ref(self) -> PassRef:
        return self.parts[0][0]

    @property
    def token(self) -> np.void:
        token: np.void = self.ref.tokens[self.parts[0][1]]
        return token


class Conditions:
    """Numbers the baseline's float inputs, such as images, so that similar ones can be paired."""

    def __init__(self, baseline: RunIndex) -> None:
        sketches = [ref.conditions for ref in baseline.passes if len(ref.conditions)]
        self._in_order = _centred(np.concatenate(sketches)) if sketches else np.zeros((0, 32))
        self._known = np.unique(self._in_order, axis=0)

    def nearest(self, sketches: NDArray[np.float32]) -> list[tuple[int | None, float]]:
        """For each, a number and the relative distance to it."""
        return [self._nearest(sketch) for sketch in _centred(sketches)] if len(sketches) else []

    def number_in_order(self, sample: int) -> int | None:
        return self._nearest(self._in_order[sample])[0] if sample < len(self._in_order) else None

    def _nearest(self, sketch: NDArray[np.float64]) -> tuple[int | None, float]:
        if not len(self._known):
            return None, np.inf
        distances = np.linalg.norm(self._known - sketch, axis=1) / (np.linalg.norm(sketch) + 1e-30)
        best = int(distances.argmin())
        return best if distances[best] <= CONDITION_TOLERANCE else None, float(distances[best])


def _centred(sketches: NDArray[np.float32]) -> NDArray[np.float64]:
    """The mean counts once, not in every bucket, where it would make all photographs alike."""
    values = np.nan_to_num(sketches.astype(np.float64))
    mean = values.mean(axis=1, keepdims=True)
    return np.hstack([values - mean, mean])


class Occurrences:
    """They are kept as columns of numbers, since an object for each would outweigh the frames."""

    def __init__(self, index: RunIndex, conditions: Conditions) -> None:
        self.paired_in_order = False
        self.refs: list[PassRef] = []
        self.prefixes = np.zeros(0, np.uint64)  # distinct, and sorted
        self.table = np.zeros(0, _ENTRY)
        self._by_prefix = np.zeros(0, np.intp)  # numbers; a prefix's are in order of arrival
        self._starts = np.zeros(1, np.intp)  # of each prefix among those
        self._later_parts: dict[int, list[tuple[PassRef, int]]] = {}
        self._index = index
        self._conditions = conditions
        self._open: dict[
            tuple[str, str], tuple[int, dict[tuple[int, int], tuple[int, PassRef]]]
        ] = {}
        self._samples = 0
        self._nearest: dict[int | None, float] = {}  # by condition, of this run's samples

    def listed(self, numbers: Sequence[int] | NDArray[np.intp]) -> list[TokenOccurrence]:
        at = np.asarray(numbers, np.intp)
        return [
            TokenOccurrence(
                n, prefix, ordinal, [(self.refs[ref], slot), *self._later_parts.get(n, ())], seen
            )
            for n, (prefix, ordinal, ref, slot, seen) in zip(
                at.tolist(), self.table[at].tolist(), strict=True
            )
        ]

    def numbers_at(self, place: int) -> NDArray[np.intp]:
        """The occurrences of `prefixes[place]`."""
        return self._by_prefix[self._starts[place] : self._starts[place + 1]]

    def of(self, prefix_hash: int) -> list[TokenOccurrence]:
        place = int(self.prefixes.searchsorted(np.uint64(prefix_hash)))
        is_known = place < len(self.prefixes) and int(self.prefixes[place]) == prefix_hash
        return self.listed(self.numbers_at(place)) if is_known else []

    @property
    def firsts(self) -> NDArray[np.intp]:
        """The first occurrence of each of `prefixes`."""
        return self._by_prefix[self._starts[:-1]]

    @property
    def counts(self) -> NDArray[np.intp]:
        return np.diff(self._starts)

    def names(self, numbers: NDArray[np.intp]) -> NDArray[np.uint64]:
        """Their tokens' names, with no condition mixed in."""
        names = np.concatenate([np.zeros(0, np.uint64), *(r.tokens["name"] for r in self.refs)])
        starts = np.cumsum([0, *(len(ref.tokens) for ref in self.refs)])
        return np.asarray(names[starts[self.table["ref"][numbers]] + self.table["slot"][numbers]])

    def add(self, passes: list[PassRef]) -> NDArray[np.intp]:
        """Take in new passes and return the numbers of the new occurrences."""
        _link_pipeline_stages(self._index, passes)
        numbers = self._numbers(passes)
        flat = [number for listed in numbers for number in listed]
        if flat and not len(self.table):
            self.paired_in_order = all(number is None for number in flat)
        tables, order, count = [self.table], [np.zeros(0, np.intp)], len(self.table)
        later: list[tuple[int, int]] = []  # the tensors that a later part adds to an occurrence
        for ref, own in zip(passes, numbers, strict=True):
            tables.append(new := np.array(list(self._entries(ref, own, count, later)), _ENTRY))
            self.refs.append(ref)
            # A decoder's tokens inherit from the encoder's, whose error must be known by then.
            is_causal = ref.tokens["flags"][new["slot"]] & int(TokenFlag.BIDIRECTIONAL) == 0
            order.append(count + np.argsort(is_causal, kind="stable"))
            count += len(new)
        if passes:
            self.table = np.concatenate(tables)
            for number, tensors in later:
                self.table["tensors_seen"][number] += tensors
            self._sort()
        return np.concatenate(order)

    def _sort(self) -> None:
        prefixes, models = self.table["prefix"], dict[tuple[int, str], int]()
        self._by_prefix = np.argsort(prefixes, kind="stable")
        self._starts = run_starts(prefixes[self._by_prefix])
        self.prefixes = prefixes[self.firsts]
        of_ref = [models.setdefault((ref.rank, ref.root), len(models)) for ref in self.refs]
        model = np.array(of_ref, np.intp)[self.table["ref"]]
        self.table["ordinal"] = ordinals(prefixes, model)

    def _numbers(self, passes: list[PassRef]) -> list[list[int | None]]:
        """Smooth images can be near by chance, so a sample yields to one that is far nearer."""
        found = [self._conditions.nearest(ref.conditions) for ref in passes]
        for number, distance in (pair for pairs in found for pair in pairs):
            self._nearest[number] = min(distance, self._nearest.get(number, distance))
        return [
            [n if d <= max(_SURELY_SAME, 3 * self._nearest[n]) else None for n, d in pairs]
            for pairs in found
        ]

    def _entries(
        self, ref: PassRef, numbers: list[int | None], count: int, later: list[tuple[int, int]]
    ) -> Iterator[tuple[int, ...]]:
        """The pass's new occurrences, which follow `count` others."""
        step, in_step = self._open.get((ref.frame.stream, ref.root), (-1, {}))
        if step != ref.step:
            in_step = {}
            self._open[ref.frame.stream, ref.root] = ref.step, in_step
        salts = [self._salt(ref, number) for number in numbers]
        copies: dict[int, int] = {}
        listed = zip(ref.tokens.tolist(), ref.tensors_seen.tolist(), strict=True)
        for slot, ((prefix_hash, _, _, _, sequence, _), tensors_seen) in enumerate(listed):
            if not tensors_seen:
                continue
            prefix_hash ^= salts[sequence] if salts else 0
            copy = copies[prefix_hash] = copies.get(prefix_hash, -1) + 1
            number, first = in_step.get((prefix_hash, copy), (-1, ref))
            if number >= 0 and not (ref.root and ref.structure.leaves & first.structure.leaves):
                self._later_parts.setdefault(number, []).append((ref, slot))
                later.append((number, tensors_seen))
                continue
            in_step[prefix_hash, copy] = count, ref
            count += 1
            yield prefix_hash, 0, len(self.refs), slot, tensors_seen

    def _salt(self, ref: PassRef, number: int | None) -> int:
        if self.paired_in_order and (ref.tokens["flags"] & int(TokenFlag.ANONYMOUS)).all():
            number = self._conditions.number_in_order(self._samples)
        self._samples += 1
        return ((-self._samples if number is None else number + 1) * _SPREAD) % (1 << 64)


def _link_pipeline_stages(index: RunIndex, passes: list[PassRef]) -> None:
    """A later stage has no token ids, but its input rows are an earlier stage's output rows."""
    ranks = {ref.rank for ref in passes}
    if len(ranks) < 2 or not any(_is_anonymous(ref) for ref in passes if ref.rank > min(ranks)):
        return
    senders: dict[int, tuple[PassRef, int]] = {}
    for ref in passes:
        item = index.load(ref)
        top_level = [call for call in item.layout.calls if call.parent < 0]
        received = [tensor for call in top_level[:1] for _, tensor in call.inputs]
        for tensor in received if _is_anonymous(ref) else ():
            found = {
                slot: senders[digest]
                for slot, digest in _row_hashes(
                    item.rows_of(tensor), item.axes, item.layout.tensors[tensor].axis
                )
                if digest in senders
                and not senders[digest][0].structure.leaves & ref.structure.leaves
            }
            if found:
                _adopt_tokens(ref, found)
                break
        for tensor in [tensor for call in top_level[-1:] for _, tensor in call.outputs]:
            axis = item.layout.tensors[tensor].axis
            for slot, digest in _row_hashes(item.rows_of(tensor), item.axes, axis):
                senders[digest] = ref, slot


def _is_anonymous(ref: PassRef) -> bool:
    return bool(ref.root) and bool((ref.tokens["flags"] & int(TokenFlag.ANONYMOUS)).all())


def _row_hashes(rows: Rows, axes: NDArray[np.int32], axis: int) -> list[tuple[int, int]]:
    if axis < 0:
        return []
    slots = np.flatnonzero(axes[axis] >= 0)
    return list(zip(slots.tolist(), rows["hash"][0, axes[axis, slots]].tolist(), strict=True))


def _adopt_tokens(ref: PassRef, found: dict[int, tuple[PassRef, int]]) -> None:
    sender = next(iter(found.values()))[0]
    for slot in range(len(ref.tokens)):
        if slot in found and found[slot][0].rank == sender.rank:
            ref.tokens[slot] = found[slot][0].tokens[found[slot][1]]
            ref.tensors_seen[slot] *= found[slot][0].tensors_seen[found[slot][1]] > 0
        else:
            ref.tensors_seen[slot] = 0
    fits = ref.tokens["sequence"].max() < len(sender.conditions)
    ref.conditions = sender.conditions if fits else sender.conditions[:0]
    ref.requests = sender.requests
