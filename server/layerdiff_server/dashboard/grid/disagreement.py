"""An audit's heatmap colours only the tokens on which copies disagree. Rounding stays grey."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from layerdiff_analysis.tile import CellState
from layerdiff_core.models.report import Culprit
from layerdiff_server.dashboard.grid.binning import Reader
from layerdiff_server.dashboard.grid.measures import Array, Measure
from layerdiff_server.dashboard.grid.sheet import STATE, Part

Measures = dict[str, dict[str, Measure]]


def only_disagreements(measures: Measures, culprits: Sequence[Culprit]) -> Measures:
    @cache
    def agrees(part: Part) -> Array:
        return ~_disagreeing(part, culprits)

    @cache  # measures that share a reader go on sharing a binned result
    def greyed(read: Reader) -> Reader:
        def states(part: Part) -> Array:
            own = read(part)
            is_rounding = agrees(part) & (own == CellState.DIFFERS)
            return np.where(is_rounding, np.uint8(CellState.IDENTICAL), own)

        return states

    return {
        error: {name: replace(each, states=greyed(each.states)) for name, each in group.items()}
        for error, group in measures.items()
    }


def _disagreeing(part: Part, culprits: Sequence[Culprit]) -> Array:
    """The columns where a culprit's error is nearer, on a log scale, to its fault than to noise."""
    found = np.zeros(len(part.columns), bool)
    for culprit in (each for each in culprits if each.module in part.modules):
        row = part.modules.index(culprit.module)
        least = (culprit.rel_l2 or 0) / math.sqrt(max(culprit.gain or 1, 1))
        wrong = (part.plane("rel_l2")[row] > least) | (part.plane(STATE)[row] > CellState.DIFFERS)
        if 0 < culprit.requests_affected == len(culprit.requests):
            wrong &= np.isin(part.requests, culprit.requests)[part.columns["request"]]
        found |= wrong
    return found
