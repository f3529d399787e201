"""Pairs each occurrence of a token in the candidate with the closest one in the baseline."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.module_names import ModuleNames
from layerdiff_analysis.align.occurrences import Occurrences, TokenOccurrence
from layerdiff_analysis.grouping import run_starts
from layerdiff_core.records import TokenFlag

# Search only a prefix's first copies, since a system prompt can recur thousands of times.
COPIES_CONSIDERED = 12
_RECENT_PREFIXES = 1 << 14


@dataclass(eq=False, slots=True)
class TokenPair:
    """Each list has one entry, or rank slot, for each rank that saw the token, lowest first."""

    candidate: list[TokenOccurrence]
    baseline: list[TokenOccurrence]


class TokenPairs:
    """Many pairs, kept as the numbers of their occurrences."""

    def __init__(self, candidate: Occurrences, baseline: Occurrences) -> None:
        self._sides = candidate, baseline
        self._numbers = array("q"), array("q")
        self._starts = array("q", [0]), array("q", [0])

    def __len__(self) -> int:
        return len(self._starts[0]) - 1

    def append(self, candidate: Iterable[int], baseline: Iterable[int]) -> None:
        for numbers, starts, own in zip(
            self._numbers, self._starts, (candidate, baseline), strict=True
        ):
            numbers.extend(own)
            starts.append(len(numbers))

    def extend(self, pairs: Iterable[TokenPair]) -> None:
        for pair in pairs:
            self.append([o.number for o in pair.candidate], [o.number for o in pair.baseline])

    def listed(self, at: Sequence[int]) -> list[TokenPair]:
        sides = []
        for side, numbers, starts in zip(self._sides, self._numbers, self._starts, strict=True):
            spans = [numbers[starts[n] : starts[n + 1]] for n in at]
            flat = iter(side.listed([number for span in spans for number in span]))
            sides.append([list(islice(flat, len(span))) for span in spans])
        return list(map(TokenPair, *sides))

    @property
    def firsts(self) -> NDArray[np.intp]:
        """The number of each pair's first occurrence in the candidate."""
        return np.array(self._numbers[0], np.intp)[np.array(self._starts[0][:-1], np.intp)]


def pair_occurrences(
    candidate: Occurrences, numbers: NDArray[np.intp], baseline: Occurrences, names: ModuleNames
) -> TokenPairs:
    """Pair the candidate's occurrences that have these numbers, in that order."""
    numbers = numbers[np.isin(candidate.table["prefix"][numbers], baseline.prefixes)]
    # The parts of one model share a pair. A second copy of the model has its own.
    models: dict[tuple[frozenset[str], str], int] = {}
    of_ref = [
        models.setdefault(
            (frozenset(names.roots.get(root, ())), root * (root in names.copies)), len(models)
        )
        for root in (ref.root for ref in candidate.refs)
    ]
    families, entries = [family for family, _ in models], candidate.table[numbers]
    model = np.array(of_ref, np.intp)[entries["ref"]]
    order = np.lexsort((model, entries["ordinal"], entries["prefix"]))
    starts = run_starts(entries["prefix"][order], entries["ordinal"][order], model[order])
    leaders, members = order[starts[:-1]], numbers[order]
    places = baseline.prefixes.searchsorted(entries["prefix"][leaders])
    lone = np.where(baseline.counts[places] == 1, baseline.firsts[places], -1)
    groups = np.stack([starts[:-1], starts[1:], model[leaders], places, lone], axis=1)

    @lru_cache(maxsize=_RECENT_PREFIXES)
    def by_rank(place: int) -> list[tuple[tuple[int, str], list[TokenOccurrence]]]:
        found: dict[tuple[int, str], list[TokenOccurrence]] = {}
        for copy in baseline.listed(baseline.numbers_at(place)):
            found.setdefault((copy.ref.rank, copy.ref.root), []).append(copy)
        return sorted(found.items())

    pairs, refs = TokenPairs(candidate, baseline), baseline.table["ref"]
    for group in groups[np.argsort(leaders)]:
        start, stop, kind, place, only = group.tolist()
        ours, family = members[start:stop].tolist(), families[kind]
        if only >= 0:
            theirs = [only] * (baseline.refs[refs[only]].root in family)
        else:
            (first,) = candidate.listed(ours[:1])
            theirs = [
                _closest(first, c).number for (_, root), c in by_rank(place) if root in family
            ]
        if theirs:
            pairs.append(ours, theirs)
    return pairs


def _closest(occurrence: TokenOccurrence, copies: list[TokenOccurrence]) -> TokenOccurrence:
    """Prefer the copy that went through the same modules in the same way: it may be bit-equal."""
    if len(copies) == 1:
        return copies[0]
    shape = len(occurrence.ref.tokens), occurrence.parts[0][1]
    decode = occurrence.token["flags"] & int(TokenFlag.DECODE)

    def distance(copy: TokenOccurrence) -> tuple[int, bool, bool, bool]:
        return (
            abs(copy.tensors_seen - occurrence.tensors_seen) * 8 // max(occurrence.tensors_seen, 1),
            (len(copy.ref.tokens), copy.parts[0][1]) != shape,
            bool(copy.token["flags"] & int(TokenFlag.DECODE) != decode),
            copy.ordinal != occurrence.ordinal,
        )

    return min(
        copies[occurrence.ordinal : occurrence.ordinal + 1] + copies[:COPIES_CONSIDERED],
        key=distance,
    )
