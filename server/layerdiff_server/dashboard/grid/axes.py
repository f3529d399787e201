"""The rows and columns of a heatmap, and the bin that each module and token falls in."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from layerdiff_server.dashboard.grid.binning import LEFT_OUT, bin_edges, bins_of
from layerdiff_server.dashboard.grid.folding import Line, fold_lines, split_block
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.grid.sheet import Indices, Sheet
from layerdiff_server.dashboard.grid.tokens import Texts, token_text

_TIME_BINS = 120
_MOST_MILLISECONDS = 10**12 - 2  # as many digits as a zoom window has


@dataclass
class Heading:
    """One row or column on the screen."""

    label: str
    last: str | None = None  # the label of its last item, where it holds several
    text: str = ""  # the token, where it is just one
    size: int = 1  # modules or tokens in it
    block: str | None = None
    folded: bool = False
    starts_group: bool = False  # the first column of a request or a rank


@dataclass
class Axis:
    title: str
    headings: list[Heading]
    edges: list[int]  # in the units of the zoom window
    count: int  # of those units with no zoom


def module_axis(
    sheet: Sheet, chosen: Indices, query: GridQuery, marked: Collection[str]
) -> tuple[Axis, Indices]:
    return _line_axis("module", sheet, fold_lines(sheet.modules, chosen.tolist(), query, marked),
                      query.y, query.height)  # fmt: skip


def block_axis(sheet: Sheet, chosen: Indices, query: GridQuery) -> tuple[Axis, Indices]:
    return _line_axis("block", sheet, _grouped(sheet, chosen, 0), query.y, query.height)


def type_axis(sheet: Sheet, chosen: Indices, query: GridQuery) -> tuple[Axis, Indices]:
    """Like the rows, these columns are bins of modules."""
    lines = sorted(_grouped(sheet, chosen, 1), key=lambda line: not line.label)
    for line in lines:
        line.label = line.label or "(itself)"
    return _line_axis("module type", sheet, lines, query.x, query.width)


def token_axis(
    sheet: Sheet, chosen: Indices, query: GridQuery, texts: Texts
) -> tuple[Axis, Indices]:
    columns = sheet.columns[chosen]
    edges = bin_edges(len(chosen), query.x, query.width)
    changes = (np.diff(columns["request"]) != 0) | (np.diff(columns["rank"]) != 0)
    group_bins = set(bins_of(np.flatnonzero(changes) + 1, edges).tolist())
    positions, ids = columns["position"], columns["id"]
    headings = [
        Heading(
            label=str(positions[start]),
            last=str(positions[stop - 1]) if stop - start > 1 else None,
            text=token_text(int(ids[start]), texts) if stop - start == 1 else "",
            size=stop - start,
            starts_group=index in group_bins,
        )
        for index, (start, stop) in enumerate(pairwise(edges.tolist()))
    ]
    bins = np.full(len(sheet.columns), LEFT_OUT)
    bins[chosen] = bins_of(np.arange(len(chosen)), edges)
    return Axis("position", headings, edges.tolist(), len(chosen)), bins


def step_axis(sheet: Sheet, chosen: Indices, query: GridQuery) -> tuple[Axis, Indices]:
    steps, places, sizes = np.unique(
        sheet.columns["step"][chosen], return_inverse=True, return_counts=True
    )
    edges = bin_edges(len(steps), query.x, query.width)
    headings = [
        Heading(
            label=str(steps[start]),
            last=str(steps[stop - 1]) if stop - start > 1 else None,
            size=int(sizes[start:stop].sum()),
        )
        for start, stop in pairwise(edges.tolist())
    ]
    bins = np.full(len(sheet.columns), LEFT_OUT)
    bins[chosen] = bins_of(places, edges)
    return Axis("step", headings, edges.tolist(), len(steps)), bins


def time_axis(sheet: Sheet, chosen: Indices, query: GridQuery) -> tuple[Axis, Indices]:
    """Bins of equal length, so that a pause shows as a gap. The unit is the millisecond."""
    chosen = chosen[np.isfinite(sheet.columns["time"][chosen])]
    times = sheet.columns["time"][chosen]
    start = float(times.min()) if len(times) else 0.0
    places = np.minimum((times - start) * 1000, _MOST_MILLISECONDS).astype(np.intp)
    count = int(places.max(initial=-1)) + 1
    edges = bin_edges(count, query.x, min(query.width, _TIME_BINS))
    bins = np.full(len(sheet.columns), LEFT_OUT)
    bins[chosen] = bins_of(places, edges)
    sizes = np.bincount(bins[bins != LEFT_OUT], minlength=len(edges)).tolist()
    labels = [str(round(1000 * start) + edge) for edge in edges.tolist()]  # the page formats them
    headings = [Heading(a, b, size=n) for (a, b), n in zip(pairwise(labels), sizes, strict=False)]
    return Axis("time", headings, edges.tolist(), count), bins


def _grouped(sheet: Sheet, chosen: Indices, part: int) -> list[Line]:
    lines: dict[str, Line] = {}
    for index in chosen.tolist():
        label = split_block(sheet.modules[index])[part]
        lines.setdefault(label, Line(label, [])).members.append(index)
    return list(lines.values())


def _line_axis(
    title: str, sheet: Sheet, lines: list[Line], window: str, limit: int
) -> tuple[Axis, Indices]:
    edges = bin_edges(len(lines), window, limit).tolist()
    bins = np.full(len(sheet.modules), LEFT_OUT)
    headings = []
    for index, (start, stop) in enumerate(pairwise(edges)):
        members = [member for line in lines[start:stop] for member in line.members]
        bins[members] = index
        first = lines[start]
        headings.append(
            Heading(
                label=first.label,
                last=lines[stop - 1].label if stop - start > 1 else None,
                size=len(members),
                block=first.block,
                folded=first.folded,
            )
        )
    return Axis(title, headings, edges, len(lines)), bins
