"""Where inside the rows two whole tensors differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from layerdiff_analysis.tile import CellState
from layerdiff_server.dashboard.grid.axes import Axis, Heading
from layerdiff_server.dashboard.grid.binning import bin_edges
from layerdiff_server.dashboard.grid.heatmap import Heatmap, paint
from layerdiff_server.dashboard.grid.measures import Array, Measure
from layerdiff_server.dashboard.grid.query import GridQuery

WORST = 12
HISTOGRAM_BINS = 48
_FIRST_NONFINITE = 4
_ABSOLUTE = Measure("Absolute error", lambda part: part.plane("error"))


@dataclass
class Element:
    position: int
    text: str
    request: str  # empty where there is only one
    channel: int
    baseline: str  # as text, since JSON has no NaN and these are often NaN
    candidate: str
    error: str


@dataclass
class Histogram:
    edges: list[float]  # log10 of the absolute error
    counts: list[int]
    equal: int
    nonfinite: int


@dataclass
class ElementView:
    heatmap: Heatmap
    histogram: Histogram
    worst: list[Element]


def inspect_elements(
    baseline: Array,
    candidate: Array,
    positions: Array,
    texts: Sequence[str],
    query: GridQuery,
    requests: Sequence[str] = (),
) -> ElementView:
    """Both tensors are [tokens, width]. All three results cover the zoom window."""
    token_edges = bin_edges(baseline.shape[0], query.y, query.height)
    channel_edges = bin_edges(baseline.shape[1], query.x, query.width)
    top, left = int(token_edges[0]), int(channel_edges[0])
    window = slice(top, token_edges[-1]), slice(left, channel_edges[-1])
    error = _absolute_error(baseline[window], candidate[window])

    binned = np.maximum.reduceat(error, channel_edges[:-1] - left, axis=1)
    binned = np.maximum.reduceat(binned, token_edges[:-1] - top, axis=0)
    states = np.select(
        [np.isinf(binned), binned > 0],
        [CellState.NONFINITE, CellState.DIFFERS],
        CellState.IDENTICAL,
    ).astype(np.uint8)
    labels = [f"{position} {text}" for position, text in zip(positions, texts, strict=True)]
    if len(set(requests)) > 1:
        labels = [f"{request}: {label}" for request, label in zip(requests, labels, strict=True)]
    rows = _axis("token", labels, token_edges.tolist())
    columns = _axis("channel", list(map(str, range(baseline.shape[1]))), channel_edges.tolist())

    worst = []
    for flat in _largest(error.ravel()):
        row, channel = top + flat // error.shape[1], left + flat % error.shape[1]
        before, after = float(baseline[row, channel]), float(candidate[row, channel])
        numbers = (f"{number:.6g}" for number in (before, after, after - before))
        worst.append(
            Element(
                int(positions[row]),
                texts[row],
                requests[row] if requests else "",
                channel,
                *numbers,
            )
        )
    return ElementView(paint(rows, columns, binned, states, _ABSOLUTE), _histogram(error), worst)


def _absolute_error(baseline: Array, candidate: Array) -> Array:
    """Zero where both hold the same NaN or Inf, and infinite where only one does."""
    with np.errstate(invalid="ignore"):
        error = np.abs(np.subtract(candidate, baseline, dtype=np.float64))
    error[np.isnan(error)] = np.inf
    error[(baseline == candidate) | (np.isnan(baseline) & np.isnan(candidate))] = 0
    return np.asarray(error)


def _axis(title: str, labels: list[str], edges: list[int]) -> Axis:
    headings = [
        Heading(labels[start], labels[stop - 1] if stop - start > 1 else None, size=stop - start)
        for start, stop in pairwise(edges)
    ]
    return Axis(title, headings, edges, len(labels))


def _largest(error: Array) -> list[int]:
    """NaN and Inf cannot be ranked. The first few lead, then the largest finite errors."""
    broken = np.flatnonzero(np.isinf(error))
    finite, count = np.where(np.isinf(error), 0, error), min(WORST, len(error))
    largest = np.sort(np.argpartition(finite, -count)[-count:])
    largest = largest[np.argsort(-finite[largest], kind="stable")]
    largest = largest[finite[largest] > 0]
    leading = broken[: max(_FIRST_NONFINITE, WORST - len(largest))]
    return [int(index) for index in (*leading, *largest)][:WORST]


def _histogram(error: Array) -> Histogram:
    counts, edges = np.histogram(np.log10(error[np.isfinite(error) & (error > 0)]), HISTOGRAM_BINS)
    return Histogram(
        edges.tolist(), counts.tolist(), int((error == 0).sum()), int(np.isinf(error).sum())
    )
