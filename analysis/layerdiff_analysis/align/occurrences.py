"""Each time that a token went through a model, looked up by the hash of its prefix."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import Rows

# Casts move a condition by a few percent. Unrelated inputs are about 1.4 apart.
CONDITION_TOLERANCE = 0.25
_SURELY_SAME = 0.05
_SPREAD = 0x9E3779B97F4A7C15


@dataclass(eq=False, slots=True)
class TokenOccurrence:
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
    def __init__(self, index: RunIndex, conditions: Conditions) -> None:
        self.by_prefix: dict[int, list[TokenOccurrence]] = {}
        self.paired_in_order = False
        self._index = index
        self._conditions = conditions
        self._ordinals: Counter[tuple[int, int, str]] = Counter()
        self._open: dict[tuple[str, str], tuple[int, dict[tuple[int, int], TokenOccurrence]]] = {}
        self._samples = 0
        self._nearest: dict[int | None, float] = {}  # by condition, of this run's samples

    def add(self, passes: list[PassRef]) -> list[TokenOccurrence]:
        """Take in new passes and return the new occurrences."""
        _link_pipeline_stages(self._index, passes)
        numbers = self._numbers(passes)
        flat = [number for listed in numbers for number in listed]
        if flat and not self.by_prefix:
            self.paired_in_order = all(number is None for number in flat)
        pairs = zip(passes, numbers, strict=True)
        return [v for ref, n in pairs for v in _encoder_first(ref, list(self._occurrences(ref, n)))]

    def _numbers(self, passes: list[PassRef]) -> list[list[int | None]]:
        """Smooth images can be near by chance, so a sample yields to one that is far nearer."""
        found = [self._conditions.nearest(ref.conditions) for ref in passes]
        for number, distance in (pair for pairs in found for pair in pairs):
            self._nearest[number] = min(distance, self._nearest.get(number, distance))
        return [
            [n if d <= max(_SURELY_SAME, 3 * self._nearest[n]) else None for n, d in pairs]
            for pairs in found
        ]

    def _occurrences(self, ref: PassRef, numbers: list[int | None]) -> Iterator[TokenOccurrence]:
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
            occurrence = in_step.get((prefix_hash, copy))
            if occurrence and not (
                ref.root and ref.structure.leaves & occurrence.ref.structure.leaves
            ):
                occurrence.parts.append((ref, slot))
                occurrence.tensors_seen += tensors_seen
                continue
            key = (prefix_hash, ref.rank, ref.root)
            occurrence = in_step[prefix_hash, copy] = TokenOccurrence(
                prefix_hash, self._ordinals[key], [(ref, slot)], tensors_seen
            )
            self._ordinals[key] += 1
            self.by_prefix.setdefault(prefix_hash, []).append(occurrence)
            yield occurrence

    def _salt(self, ref: PassRef, number: int | None) -> int:
        if self.paired_in_order and (ref.tokens["flags"] & int(TokenFlag.ANONYMOUS)).all():
            number = self._conditions.number_in_order(self._samples)
        self._samples += 1
        return ((-self._samples if number is None else number + 1) * _SPREAD) % (1 << 64)


def _encoder_first(ref: PassRef, occurrences: list[TokenOccurrence]) -> list[TokenOccurrence]:
    """A decoder's tokens inherit from the encoder's, whose error must be known by then."""
    causal = ((ref.tokens["flags"] & int(TokenFlag.BIDIRECTIONAL)) == 0).tolist()
    return sorted(occurrences, key=lambda occurrence: causal[occurrence.parts[0][1]])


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
