"""Which of the copies that disagree in an audit are the wrong ones.

A vote favours large batches, which bring the most copies. So it decides only where no condition
separates the copies that disagree. Where one does, the plainer schedule is the standard.
"""

from dataclasses import dataclass, field
from itertools import compress
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.blocks import Flags
from layerdiff_analysis.align.copies import Copies, Copy, votes
from layerdiff_analysis.align.occurrences import TokenOccurrence
from layerdiff_analysis.align.pairing import TokenPair
from layerdiff_analysis.explain.triggers import Condition, conditions
from layerdiff_analysis.read.schedules import Facts, schedule_facts

_COVERED = 0.95  # of the pairs that differ have a copy that meets the condition


@dataclass
class Sides:
    rows: list[TokenOccurrence]
    is_wrong: Flags
    is_known: Flags  # it can be called right or wrong
    undecided: list[TokenOccurrence] = field(default_factory=list)  # they differ, with no majority
    basis: Literal["outvoted", "plainest_schedule"] = "outvoted"
    condition: str = ""  # that separates the copies which disagree
    is_reversed: bool = False  # most errors were measured against a wrong copy


@dataclass
class _Copies:
    """Every prefix's standard, each followed by the copies that were compared with it."""

    listed: list[Copy]
    standard: NDArray[np.intp]  # for each, the row of its prefix's standard
    differs: Flags  # from that standard

    def in_prefix(self, flags: Flags) -> Flags:
        """For each copy, whether any copy of its prefix has the flag."""
        return np.asarray(np.bincount(self.standard, flags, len(flags))[self.standard] > 0)


def take_sides(alignment: Copies, pairs: list[TokenPair], bad: Flags) -> Sides:
    copies = _listed(pairs, bad)
    rows = [copy[0] for copy in copies.listed]
    found = _separating(schedule_facts(alignment.candidate, [r.parts[0] for r in rows]), copies)
    if found and not found.is_two_sided:
        sides = Sides(rows, *_by_condition(copies, found.holds))
        sides.basis = "plainest_schedule" if found.has_plainer_side else "outvoted"
    else:
        sides = Sides(rows, *_by_vote(copies, alignment))
        # A request that was outvoted on another prefix accounts for the difference here too.
        outvoted = set(map(request_of, compress(rows, sides.is_wrong)))
        explained = copies.in_prefix(np.array([request_of(row) in outvoted for row in rows]))
        sides.undecided = list(compress(rows, ~sides.is_known & ~explained))
    sides.condition = found.words if found else ""
    sides.is_reversed = bool(sides.is_wrong[copies.standard][copies.differs].mean() > 0.5)
    return sides


def request_of(occurrence: TokenOccurrence) -> tuple[str, str]:
    ref = occurrence.ref
    return ref.frame.stream, ref.request_of(int(occurrence.token["sequence"]))


def _listed(pairs: list[TokenPair], bad: Flags) -> _Copies:
    prefixes: dict[int, list[tuple[Copy, bool]]] = {}
    for pair, differs in zip(pairs, bad.tolist(), strict=True):
        own = prefixes.setdefault(pair.baseline[0].number, [(pair.baseline, False)])
        own.append((pair.candidate, differs))
    sizes = [len(own) for own in prefixes.values()]
    return _Copies(
        [copy for own in prefixes.values() for copy, _ in own],
        np.repeat(np.cumsum([0, *sizes[:-1]]), sizes),
        np.array([differs for own in prefixes.values() for _, differs in own]),
    )


def _separating(facts: Facts, copies: _Copies) -> Condition | None:
    """The condition for which copies differ just where one meets it and the other does not."""
    differs, disputed = copies.differs, copies.in_prefix(copies.differs)
    # A fault may also need a late position, so agreement at others says nothing against a rule.
    relevant = np.isin(facts["position"], facts["position"][disputed])
    best, fewest = None, len(differs)
    for condition in conditions(facts, disputed):
        theirs = condition.holds[copies.standard]
        across = (condition.holds != theirs) & relevant
        is_covered = (condition.holds | theirs)[differs].mean() >= _COVERED
        exceptions = int((across != differs).sum())
        if is_covered and 2 * (across & differs).sum() > across.sum() and exceptions < fewest:
            best, fewest = condition, exceptions
    return best


def _by_condition(copies: _Copies, holds: Flags) -> tuple[Flags, Flags]:
    """Which copies are wrong, and which are known to be right or wrong."""
    disputed, has_plain = copies.in_prefix(copies.differs), copies.in_prefix(~holds)
    # The standard itself meets the condition where no copy is plainer in that respect.
    is_refuted = holds[copies.standard] & np.where(
        has_plain, copies.in_prefix(copies.differs & ~holds), disputed
    )
    return np.where(is_refuted, holds, copies.differs), has_plain | disputed


def _by_vote(copies: _Copies, alignment: Copies) -> tuple[Flags, Flags]:
    wrong, known = copies.differs.copy(), np.ones(len(copies.listed), bool)
    for start in np.unique(copies.standard[copies.differs]).tolist():
        own = slice(start, int(np.searchsorted(copies.standard, start, side="right")))
        listed, differs = copies.listed[own], copies.differs[own]
        weights = np.array(votes(listed))
        lead = weights[differs].sum() - weights[~differs].sum()
        # Copies that differ from the standard are no majority if they differ from each other.
        central = alignment.central[listed[0][0].number]
        is_backed = any(copy[0].number == central for copy in compress(listed, differs))
        if lead > 1e-9 and is_backed:
            wrong[own] = ~differs
        elif lead > -1e-9:
            wrong[own] = known[own] = False
    return wrong, known
