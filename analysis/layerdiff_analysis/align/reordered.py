"""Finds tensors whose columns are in another order in the two runs, with no effect beyond.

llama.cpp orders each head's queries and keys differently than transformers does, for example.
Such rows are compared by their norms and extremes alone, which no order changes.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layerdiff_analysis.align.blocks import Block, measure_blocks
from layerdiff_analysis.align.gather import Gathered
from layerdiff_analysis.align.matching import Match, place_in_layer
from layerdiff_analysis.medians import row_medians
from layerdiff_analysis.read.sites import CallInfo, TensorSite
from layerdiff_analysis.rounding import row_roundoff

_TOKENS = 24  # that the decision is made on
_FAR = 0.15  # a reordered row is at least this far off
_HEALTHY_GAIN = 3.0  # of a module's error over what it was handed
_APART = 5.0  # the reordered row's error over that of the result that it feeds
_VANISHED = 200.0  # with this ratio, the result's own error is too small to come from that row


class _Fit(NamedTuple):
    error: float  # relative
    gap: float  # between the two rows' norms and extremes, relative to them


def mark_reordered(
    matches: dict[TensorSite, Match], ours: Gathered, theirs: Gathered, grafted: frozenset[str]
) -> None:
    """Layers vote, so that a fault in one of them is not put on its reordered tensors.

    The readers of a `grafted` site got the baseline's rows, so their being right shows nothing.
    """
    fits = _fits(matches, ours, theirs)
    far = {site for site, own in fits.items() if any(fit.error > _FAR for fit in own)}
    far -= {site for site in far if any(twin.key in grafted for twin in (site, *site.twins))}
    far -= {site for site in far if _is_by_product(site, far)}
    if not far:
        return
    results = _Results(matches, fits, far)
    votes: Counter[tuple[object, int, bool]] = Counter()
    outcomes: dict[tuple[TensorSite, int], bool | None] = {}
    for site in far:
        for number, fit in enumerate(fits[site]):
            if fit.error > _FAR:
                outcomes[site, number] = outcome = results.is_harmless(site, fit)
                votes[place_in_layer(site), number, bool(outcome)] += outcome is not None
    for (site, number), outcome in outcomes.items():
        harmless, harmful = (votes[place_in_layer(site), number, each] for each in (True, False))
        if outcome or harmless >= max(harmful, 1):
            for twin in (twin for twin in (site, *site.twins) if twin in far):
                blocks = list(matches[twin].blocks)
                if len(blocks) == len(fits[site]):
                    blocks[number] = blocks[number]._replace(reordered=True)
                    matches[twin].blocks = tuple(blocks)


class _Results:
    """The errors of the modules' outputs, and of what those modules were handed."""

    def __init__(
        self,
        matches: dict[TensorSite, Match],
        fits: dict[TensorSite, list[_Fit]],
        far: set[TensorSite],
    ) -> None:
        self._matches, self._far = matches, far
        self._errors = {site: max(fit.error for fit in own) for site, own in fits.items()}
        self._mains = {(s.call.key.root, s.call.key.place): s for s in fits if s.main}
        self._inside: dict[TensorSite | None, list[float]] = {}
        for site in self._mains.values():
            around = self._around(site.call)
            if around is not None and site not in around.twins:
                self._inside.setdefault(around, []).extend(fit.error for fit in fits[site])

    def is_harmless(self, site: TensorSite, fit: _Fit) -> bool | None:
        """Whether the row is reordered and its reader is right. None if errors before hide that."""
        result = None if site.is_output else self._main(site.call)
        if result is None or (result in self._far and not site.call.children):
            result = self._around(site.call)
        if result is None:
            return None
        error, handed = self._errors[result], self._handed(result)
        allowed = _HEALTHY_GAIN * handed
        if fit.error < _APART * handed:
            return None
        is_right = error <= min(allowed, fit.error / _APART) or error <= fit.error / _VANISHED
        return is_right and fit.gap <= max(allowed, fit.error / _VANISHED)

    def _handed(self, result: TensorSite) -> float:
        """From its inputs, its rounding, and the least that a module inside it errs."""
        call = result.call
        given = [self._errors[s] for s in call.inputs if s in self._errors]
        least = min(self._inside.get(result, [0.0]))
        errors = [min(given, default=0.0), *(e for e in (*given, least) if e <= _FAR)]
        if not call.children and errors[0] > _FAR and (around := self._around(call)):
            return self._handed(around)  # its only input is the reordered one
        dtypes = (site.spec.dtype for site in self._matches[result].hypothesis.sites)
        return math.hypot(max(errors), 2 * max(map(row_roundoff, dtypes)))

    def _main(self, call: CallInfo) -> TensorSite | None:
        return self._mains.get((call.key.root, call.key.place))

    def _around(self, call: CallInfo) -> TensorSite | None:
        """The output of the nearest module that holds it. Dumps have paths, but no parents."""
        path = call.key.place
        while path:
            path = path.rpartition(".")[0]
            if found := self._mains.get((call.key.root, path)):
                return found
        return None


def _is_by_product(site: TensorSite, far: set[TensorSite]) -> bool:
    """Whether it is an extra output, such as attention weights, that no module reads.

    A right result further on then says nothing about it. The exception is a module whose main
    output is reordered too, as when one projection returns queries and keys.
    """
    places = (site, *site.twins)
    is_unread = all(each.is_output and not each.main for each in places)
    return is_unread and not any(s.main and s in far for each in places for s in each.call.outputs)


def _fits(
    matches: dict[TensorSite, Match], ours: Gathered, theirs: Gathered
) -> dict[TensorSite, list[_Fit]]:
    """For each block of each float site, the median over a few tokens."""
    count = ours.index.shape[2]
    at = np.unique(np.linspace(0, count - 1, _TOKENS).astype(int))
    blocks: dict[TensorSite, list[Block]] = {
        site: [block._replace(reordered=False) for block in match.blocks]
        for site, match in matches.items()
        if site.is_float and not match.blocks[0].statistics_only
    }
    sides = (replace(side, index=side.index[:, :, at], whole={}) for side in (ours, theirs))
    found = measure_blocks([block for own in blocks.values() for block in own], *sides)
    with np.errstate(all="ignore"):
        peaks = np.maximum(found.baseline_max, -found.baseline_min)
        ends = np.hypot(
            found.candidate_max - found.baseline_max, found.candidate_min - found.baseline_min
        )
        gaps = np.fmax(np.abs(np.sqrt(found.candidate / found.baseline) - 1), ends / peaks / 2)
        errors = np.where(found.nonfinite, np.inf, np.sqrt(found.error / found.baseline))
    medians = (row_medians(np.where(found.compared, x, np.nan)).tolist() for x in (errors, gaps))
    listed = map(_Fit, *medians)
    fits = {site: [next(listed) for _ in own] for site, own in blocks.items()}
    return {site: own for site, own in fits.items() if all(fit.error >= 0 for fit in own)}
