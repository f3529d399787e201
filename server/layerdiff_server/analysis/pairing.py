"""Columns: one copy of a token in the candidate, beside the baseline's copy that suits it best."""

from dataclasses import dataclass

from layerdiff_core.records import TokenFlag
from layerdiff_server.analysis.visits import Visit, Visits

# A system prompt can recur thousands of times. Its first copies are as good as any.
COPIES_CONSIDERED = 12


@dataclass(eq=False, slots=True)
class Column:
    """A lane is a place in these lists: one for each rank that saw the token, lowest first."""

    candidate: list[Visit]
    baseline: list[Visit]


def pair_visits(visits: list[Visit], baseline: Visits, roots: dict[str, set[str]]) -> list[Column]:
    """`roots` gives the baseline's roots that can stand for each of the candidate's."""
    groups: dict[tuple[int, int, frozenset[str]], list[Visit]] = {}
    for visit in visits:
        if visit.name in baseline.by_name:
            family = frozenset(roots.get(visit.ref.root, ()))
            groups.setdefault((visit.name, visit.ordinal, family), []).append(visit)
    by_rank: dict[int, dict[tuple[int, str], list[Visit]]] = {}
    columns = []
    for (name, _, family), members in groups.items():
        if name not in by_rank:
            by_rank[name] = {}
            for copy in baseline.by_name[name]:
                by_rank[name].setdefault((copy.ref.rank, copy.ref.root), []).append(copy)
        lanes = [
            _closest(members[0], copies)
            for (_, root), copies in sorted(by_rank[name].items())
            if root in family
        ]
        if lanes:
            columns.append(Column(members, lanes))
    return columns


def _closest(visit: Visit, copies: list[Visit]) -> Visit:
    """Prefer the copy that went through the same modules in the same way: it may be bit-equal."""
    if len(copies) == 1:
        return copies[0]
    shape = len(visit.ref.tokens), visit.parts[0][1]
    decode = visit.token["flags"] & int(TokenFlag.DECODE)

    def distance(copy: Visit) -> tuple[int, bool, bool, bool]:
        return (
            abs(copy.reach - visit.reach) * 8 // max(visit.reach, 1),
            (len(copy.ref.tokens), copy.parts[0][1]) != shape,
            bool(copy.token["flags"] & int(TokenFlag.DECODE) != decode),
            copy.ordinal != visit.ordinal,
        )

    return min(copies[visit.ordinal : visit.ordinal + 1] + copies[:COPIES_CONSIDERED], key=distance)
