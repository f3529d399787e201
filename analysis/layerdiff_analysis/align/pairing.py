"""Pairs each occurrence of a token in the candidate with the closest one in the baseline."""

from dataclasses import dataclass
from functools import lru_cache

from layerdiff_analysis.align.module_names import ModuleNames
from layerdiff_analysis.align.occurrences import Occurrences, TokenOccurrence
from layerdiff_core.records import TokenFlag

# Search only a prefix's first copies, since a system prompt can recur thousands of times.
COPIES_CONSIDERED = 12
_RECENT_PREFIXES = 1 << 14


@dataclass(eq=False, slots=True)
class TokenPair:
    """Each list has one entry, or rank slot, for each rank that saw the token, lowest first."""

    candidate: list[TokenOccurrence]
    baseline: list[TokenOccurrence]


def pair_occurrences(
    occurrences: list[TokenOccurrence], baseline: Occurrences, names: ModuleNames
) -> list[TokenPair]:
    families = {root: frozenset(others) for root, others in names.roots.items()}
    groups: dict[tuple[int, int, frozenset[str], str], list[TokenOccurrence]] = {}
    for occurrence in occurrences:
        if occurrence.prefix_hash in baseline.by_prefix:
            root = occurrence.ref.root
            # The parts of one model share a pair. A second copy of the model has its own.
            family, copy = families.get(root, frozenset()), root * (root in names.copies)
            key = occurrence.prefix_hash, occurrence.ordinal, family, copy
            groups.setdefault(key, []).append(occurrence)

    @lru_cache(maxsize=_RECENT_PREFIXES)
    def by_rank(prefix_hash: int) -> list[tuple[tuple[int, str], list[TokenOccurrence]]]:
        found: dict[tuple[int, str], list[TokenOccurrence]] = {}
        for copy in baseline.by_prefix[prefix_hash]:
            found.setdefault((copy.ref.rank, copy.ref.root), []).append(copy)
        return sorted(found.items())

    token_pairs = []
    for (prefix_hash, _, family, _), members in groups.items():
        rank_slots = [
            _closest(members[0], copies)
            for (_, root), copies in by_rank(prefix_hash)
            if root in family
        ]
        if rank_slots:
            token_pairs.append(TokenPair(members, rank_slots))
    return token_pairs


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
