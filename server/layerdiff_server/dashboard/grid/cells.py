"""The numbers of single cells: the worst one of a bin, and one module's along the tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from layerdiff_analysis.tile import CellState
from layerdiff_core.models.report import Precision
from layerdiff_server.dashboard.grid.binning import LEFT_OUT
from layerdiff_server.dashboard.grid.heatmap import Subject, plan_heatmap
from layerdiff_server.dashboard.grid.measures import Array, Measure
from layerdiff_server.dashboard.grid.query import CellQuery
from layerdiff_server.dashboard.grid.sheet import STATE, Indices, Part, Sheet
from layerdiff_server.dashboard.grid.tokens import Token, describe_token


@dataclass
class Reading:
    metric: str
    label: str
    value: float
    unit: str
    precision: Precision
    scale: str


@dataclass
class Cell:
    module: str
    token: Token
    state: int
    readings: list[Reading]
    among: int  # cells in its bin


def worst_cell(
    subject: Subject, query: CellQuery, measure: Measure, shown: Mapping[str, Measure]
) -> Cell | None:
    """The cell that gave a bin its colour, with each of the `shown` measures."""
    sheet = subject.sheet
    modules, tokens = plan_heatmap(subject, query).members(query.row, query.column)
    best: tuple[tuple[int, float], Part, int, int, int] | None = None
    for part, part_modules, span in sheet.spans():
        columns = tokens[(tokens >= span.start) & (tokens < span.stop)] - span.start
        rows = np.flatnonzero(np.isin(part_modules, modules)) if len(columns) else columns
        if not len(rows):
            continue
        cells = np.ix_(rows, columns)
        states = measure.states(part)[cells]
        severity = np.nan_to_num(measure.severity(part)[cells], nan=-1)
        # Among undefined values, point at NaN that was passed on before a clean cell.
        severity[(severity == -1) & (part.plane(STATE)[cells] == CellState.NONFINITE)] = -0.5
        severity[states < states.max()] = -2
        row, column = np.unravel_index(severity.argmax(), severity.shape)
        rank = int(states[row, column]), float(severity[row, column])
        if best is None or rank > best[0]:
            best = rank, part, int(rows[row]), int(columns[column]), span.start
    if best is None or best[0][0] == CellState.NOT_COMPARED:
        return None
    (state, _), part, at_row, at_column, start = best
    if part.plane(STATE)[at_row, at_column] == CellState.NONFINITE:
        state = CellState.NONFINITE
    return Cell(
        module=part.modules[at_row],
        token=describe_token(sheet, start + at_column, subject.texts),
        state=state,
        readings=_readings(_one_cell(part, at_row, at_column), shown),
        among=len(modules) * len(tokens),
    )


def module_planes(sheet: Sheet, module: str, names: Iterable[str]) -> dict[str, Array]:
    """One module's states, and its row of each named plane, over all the sheet's tokens."""
    count = len(sheet.columns)
    rows: dict[str, Array] = {name: np.full(count, np.nan, np.float32) for name in names}
    rows[STATE] = np.zeros(count, np.uint8)
    for part, part_modules, span in sheet.spans():
        for row in np.flatnonzero(part_modules == sheet.module_index[module]):
            for name, values in rows.items():
                values[span] = part.plane(name)[row]
    return rows


def worst_tokens(states: Array, severity: Array, bins: Indices) -> Indices:
    """The worst token of each bin, in the order of the bins."""
    tokens = np.flatnonzero(bins != LEFT_OUT)
    keys = -np.nan_to_num(severity[tokens], nan=-1), -states[tokens].astype(int), bins[tokens]
    ranked = tokens[np.lexsort(keys)]
    return ranked[np.unique(bins[ranked], return_index=True)[1]]


def _readings(cell: Part, shown: Mapping[str, Measure]) -> list[Reading]:
    with np.errstate(all="ignore"):
        return [
            Reading(name, m.label, m.shown(m.severity(cell)).item(), m.unit, m.precision, m.scale)
            for name, m in shown.items()
        ]


def _one_cell(part: Part, row: int, column: int) -> Part:
    cell = slice(row, row + 1), slice(column, column + 1)
    return Part(
        part.modules[cell[0]],
        part.columns[cell[1]],
        part.requests,
        part.contexts,
        cache(lambda name: part.plane(name)[cell]),
    )
