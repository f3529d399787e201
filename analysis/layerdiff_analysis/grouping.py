"""Groups of equal lines in a table that is given as its columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def run_starts(*columns: NDArray[Any]) -> NDArray[np.intp]:
    """Where each run of equal lines begins, and then the number of lines."""
    differs = np.ones(len(columns[0]) + 1, bool)
    differs[1:-1] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(differs)


def ordinals(*columns: NDArray[Any]) -> NDArray[np.intp]:
    """For each line, how many equal ones came before it."""
    order = np.lexsort(columns)
    starts, counts = run_starts(*(column[order] for column in columns)), np.empty_like(order)
    counts[order] = np.arange(len(order)) - starts[:-1].repeat(np.diff(starts))
    return counts
