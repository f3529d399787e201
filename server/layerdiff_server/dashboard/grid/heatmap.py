"""A heatmap of a sheet, ready to draw."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerdiff_analysis.tile import CellState
from layerdiff_server.dashboard.grid import axes
from layerdiff_server.dashboard.grid.axes import Axis
from layerdiff_server.dashboard.grid.binning import LEFT_OUT, Reader, bin_sheet
from layerdiff_server.dashboard.grid.measures import Array, Measure
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.grid.selection import select_columns, select_modules
from layerdiff_server.dashboard.grid.shading import Tick, shade
from layerdiff_server.dashboard.grid.sheet import Indices, Sheet
from layerdiff_server.dashboard.grid.tokens import Texts
from layerdiff_server.dashboard.recent import Recent


@dataclass
class Subject:
    """A sheet and what is known about its modules and tokens."""

    sheet: Sheet
    classes: Mapping[str, str] = field(default_factory=dict)
    texts: Texts = field(default_factory=dict)
    marked: Sequence[str] = ()  # the culprits
    marked_token: int | None = None  # narrows their marks from a row to one cell
    shows_kl: bool = True
    binned: Recent[Array] = field(default_factory=lambda: Recent(8))  # for switching metrics

    def without_prompts(self) -> "Subject":
        return replace(self, texts=None)


@dataclass
class Mark:
    module: str
    row: int
    column: int | None  # None for the whole row


@dataclass
class Heatmap:
    rows: Axis
    columns: Axis
    label: str
    unit: str
    precision: str
    scale: str
    ticks: list[Tick]
    # Each is base64 of [rows, columns]: as JSON numbers they would take longer than the binning.
    values: str  # float32
    levels: str  # uint8
    states: str  # uint8, CellState
    marks: list[Mark] = field(default_factory=list)
    kl: list[float] | None = None  # of the output, for each column


@dataclass
class Plan:
    """Where each module and token of the sheet lands on the screen."""

    rows: Axis
    columns: Axis
    module_rows: Indices
    token_columns: Indices
    module_columns: Indices | None = None  # in the view by type, where all tokens share one bin

    def members(self, row: int, column: int) -> tuple[Indices, Indices]:
        """The modules and the tokens behind one cell."""
        modules = self.module_rows == row
        if self.module_columns is not None:
            modules, column = modules & (self.module_columns == column), 0
        return np.flatnonzero(modules), np.flatnonzero(self.token_columns == column)


def plan_heatmap(subject: Subject, query: GridQuery) -> Plan:
    sheet = subject.sheet
    modules = select_modules(sheet, query.modules, subject.classes)
    tokens = select_columns(sheet, query)
    if query.view == "types":
        modules = modules if len(tokens) else modules[:0]
        rows, module_rows = axes.block_axis(sheet, modules, query)
        columns, module_columns = axes.type_axis(sheet, modules, query)
        token_columns = np.full(len(sheet.columns), LEFT_OUT)
        token_columns[tokens] = 0
        return Plan(rows, columns, module_rows, token_columns, module_columns)
    rows, module_rows = axes.module_axis(sheet, modules, query, subject.marked)
    if query.view == "steps":
        columns, token_columns = axes.step_axis(sheet, tokens, query)
    elif query.view == "time":
        columns, token_columns = axes.time_axis(sheet, tokens, query)
    else:
        columns, token_columns = axes.token_axis(sheet, tokens, query, subject.texts)
    return Plan(rows, columns, module_rows, token_columns)


def build_heatmap(subject: Subject, query: GridQuery, measure: Measure) -> Heatmap:
    sheet, plan = subject.sheet, plan_heatmap(subject, query)
    shape = len(plan.rows.headings), len(plan.columns.headings)
    bins, binned_shape = plan.module_rows, shape
    if plan.module_columns is not None:
        shown = (bins != LEFT_OUT) & (plan.module_columns != LEFT_OUT)
        bins = np.where(shown, bins * shape[1] + plan.module_columns, LEFT_OUT)
        binned_shape = shape[0] * shape[1], 1

    layout = query.model_dump_json(exclude={"metric", "error"})

    def binned(read: Reader, empty: np.generic) -> Array:
        return subject.binned.get(
            (layout, read),
            lambda: bin_sheet(sheet, bins, plan.token_columns, read, np.full(binned_shape, empty)),
        )

    severity = binned(measure.severity, np.float32(np.nan))
    states = binned(measure.states, np.uint8(CellState.NOT_COMPARED))
    heatmap = paint(plan.rows, plan.columns, severity, states, measure)
    heatmap.marks = _marks(subject, plan)
    if plan.module_columns is None and subject.shows_kl:
        heatmap.kl = _output_kl(sheet, plan)
    return heatmap


def paint(rows: Axis, columns: Axis, severity: Array, states: Array, measure: Measure) -> Heatmap:
    levels, ticks = shade(np.where(states == CellState.DIFFERS, severity, np.nan), measure)
    with np.errstate(all="ignore"):
        values = measure.shown(severity).astype("<f4")
    return Heatmap(
        rows=rows,
        columns=columns,
        label=measure.label,
        unit=measure.unit,
        precision=measure.precision,
        scale=measure.scale,
        ticks=ticks,
        values=_packed(values),
        levels=_packed(levels),
        states=_packed(states),
    )


def _packed(array: Array) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _marks(subject: Subject, plan: Plan) -> list[Mark]:
    marks = []
    for module in subject.marked:
        index = subject.sheet.module_index.get(module)
        if index is None:
            continue
        row = int(plan.module_rows[index])
        column = None
        if plan.module_columns is not None:
            column = int(plan.module_columns[index])
        elif subject.marked_token is not None:
            column = int(plan.token_columns[subject.marked_token])
        if LEFT_OUT not in (row, column):
            marks.append(Mark(module, row, column))
    return marks


def _output_kl(sheet: Sheet, plan: Plan) -> list[float] | None:
    shown = plan.token_columns != LEFT_OUT
    worst = np.full(len(plan.columns.headings), np.nan)
    np.fmax.at(worst, plan.token_columns[shown], sheet.columns["kl"][shown])
    return None if np.isnan(worst).all() else list(worst.tolist())
