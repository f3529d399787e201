"""Shrinking a table to the screen by maximum, so that one bad cell never vanishes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_server.dashboard.grid.sheet import Indices, Part, Sheet

LEFT_OUT = -1
Reader = Callable[[Part], NDArray[Any]]


def bin_edges(count: int, window: str, limit: int) -> Indices:
    """The edges of at most `limit` near-equal bins over a "start-stop" window of `count` items."""
    start, stop = map(int, window.split("-")) if window else (0, count)
    stop = min(stop, count)
    if start >= stop:  # an address from before a filter, or from a longer run
        start, stop = 0, count
    bins = min(stop - start, limit)
    return start + np.arange(bins + 1) * (stop - start) // max(bins, 1)


def bins_of(places: Indices, edges: Indices) -> Indices:
    bins = np.searchsorted(edges, places, side="right") - 1
    return np.where(places < edges[-1], bins, LEFT_OUT)


def reduce_bins(values: NDArray[Any], bins: Indices, axis: int) -> tuple[NDArray[Any], Indices]:
    """The maximum within each bin that occurs along an axis, ignoring NaN, and those bins."""
    order = np.argsort(bins, kind="stable")
    order = order[bins[order] != LEFT_OUT]
    if len(order) < len(bins) or (np.diff(bins) < 0).any():
        values = values.take(order, axis)
    present, starts = np.unique(bins[order], return_index=True)
    if len(present) < len(order):
        values = np.fmax.reduceat(values, starts, axis)
    return values, present


def bin_sheet(
    sheet: Sheet, row_bins: Indices, column_bins: Indices, read: Reader, grid: NDArray[Any]
) -> NDArray[Any]:
    """Raise each cell of `grid` to the maximum of its bin. One part is in memory at a time."""
    for part, modules, span in sheet.spans():
        rows, columns = row_bins[modules], column_bins[span]
        if (rows == LEFT_OUT).all() or (columns == LEFT_OUT).all():
            continue
        # Along tokens first: they are contiguous, and there are more of them to lose.
        values, present_columns = reduce_bins(read(part), columns, axis=1)
        values, present_rows = reduce_bins(values, rows, axis=0)
        cells = np.ix_(present_rows, present_columns)
        grid[cells] = np.fmax(grid[cells], values)
    return grid
