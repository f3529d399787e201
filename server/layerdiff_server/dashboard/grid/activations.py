"""One run's own statistics, module by token, from its passes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerdiff_analysis.health.flow import Made, flow_of
from layerdiff_analysis.health.masks import meaning_of
from layerdiff_analysis.read.sites import entries_and_exits
from layerdiff_analysis.tile import COLUMN, CellState
from layerdiff_core.records import UNMAPPED, Layout, Pass, TokenFlag
from layerdiff_core.rows import Rows
from layerdiff_server.dashboard.grid.binning import reduce_bins
from layerdiff_server.dashboard.grid.measures import Array
from layerdiff_server.dashboard.grid.sheet import STATE, Indices, Part

PLANES = ("magnitude", "rms", "nonfinite", "zeros")
RequestNamer = Callable[[Pass], Sequence[str]]  # gives the request of each sequence of a pass


@dataclass
class Outputs:
    """Where a layout keeps each call's main output, with one entry for each segment."""

    layout: Layout
    classes: dict[str, str]  # by module, in order of completion
    unmapped: set[str]  # modules whose rows belong to no token
    call_modules: Indices
    call_starts: Indices  # each call's first segment
    row_starts: Indices
    axes: Indices
    widths: Array
    tensors: Indices

    @cached_property
    def flow(self) -> dict[int, Made]:
        return flow_of(self.layout)


def main_outputs(layout: Layout) -> Outputs:
    classes: dict[str, str] = {}
    unmapped: set[str] = set()
    modules: dict[str, int] = {}
    call_modules, call_starts = [], []
    segments: list[tuple[int, int, int, int]] = []
    for number, is_exit in entries_and_exits(layout):
        if not (is_exit and (call := layout.calls[number]).outputs):
            continue
        name = f"{call.module} (backward)" if call.kind == "backward" else call.module
        tensor = call.outputs[0][1]
        spec = layout.tensors[tensor]
        if spec.axis == UNMAPPED or not spec.rows or not spec.width:
            unmapped.add(name)
            continue
        classes.setdefault(name, call.cls)
        call_modules.append(modules.setdefault(name, len(modules)))
        call_starts.append(len(segments))
        start = int(layout.row_starts[tensor])
        segments += [
            (start + index * spec.rows, spec.axis, segment.width, tensor)
            for index, segment in enumerate(spec.segments)
        ]
    row_starts, axes, widths, tensors = np.array(segments, np.intp).reshape(-1, 4).T
    return Outputs(
        layout=layout,
        classes=classes,
        unmapped=unmapped,
        call_modules=np.array(call_modules, np.intp),
        call_starts=np.array(call_starts, np.intp),
        row_starts=row_starts,
        axes=axes,
        widths=widths,
        tensors=tensors,
    )


def pass_parts(
    passes: list[Pass], rank: int, name_requests: RequestNamer
) -> Iterator[tuple[Part, list[Outputs]]]:
    """One part for each stretch of passes with the same modules."""
    outputs = {layout: main_outputs(layout) for layout in {item.layout for item in passes}}
    stretches: list[list[Pass]] = []
    previous = None
    for item in passes:
        modules = list(outputs[item.layout].classes)
        if modules != previous:
            stretches.append([])
        stretches[-1].append(item)
        previous = modules
    for stretch in stretches:
        used = [outputs[layout] for layout in dict.fromkeys(item.layout for item in stretch)]
        yield _joined(stretch, outputs, rank, name_requests), used


def _joined(
    passes: list[Pass], outputs: dict[Layout, Outputs], rank: int, name_requests: RequestNamer
) -> Part:
    requests: dict[str, int] = {}
    columns, planes = [], []
    for index, item in enumerate(passes):
        flags = item.tokens["flags"]
        stored = (item.axes >= 0).any(axis=0)
        kept = np.flatnonzero(stored & (flags & TokenFlag.PADDING == 0))
        numbers = [requests.setdefault(name, len(requests)) for name in name_requests(item) or [""]]
        columns.append(_columns(item, kept, rank, index, numbers))
        planes.append(_measure(item, outputs[item.layout], kept))
    joined = {name: np.hstack([plane[name] for plane in planes]) for name in (STATE, *PLANES)}
    modules = list(outputs[passes[0].layout].classes)
    contexts = [item.context for item in passes]
    return Part(modules, np.concatenate(columns), list(requests), contexts, joined.__getitem__)


def _columns(item: Pass, kept: Indices, rank: int, context: int, requests: list[int]) -> Rows:
    tokens = item.tokens[kept]
    columns = np.zeros(len(tokens), COLUMN)
    for name in ("name", "id", "position"):
        columns[name] = tokens[name]
    columns["step"], columns["rank"], columns["context"] = item.step, rank, context
    columns["decode"] = tokens["flags"] & TokenFlag.DECODE != 0
    columns["kl"] = columns["js"] = columns["topk"] = np.nan
    columns["time"] = item.time or np.nan
    columns["request"] = np.take(requests, tokens["sequence"], mode="clip")
    return columns


def _measure(item: Pass, outputs: Outputs, kept: Indices) -> dict[str, Array]:
    if not len(outputs.call_starts) or not len(kept):
        shape = len(outputs.classes), len(kept)
        empty: dict[str, Array] = {name: np.zeros(shape, np.float32) for name in PLANES}
        return {STATE: np.zeros(shape, np.uint8), **empty}
    within = item.axes[:, kept][outputs.axes]  # [segments, tokens]
    places = outputs.row_starts[:, None] + np.maximum(within, 0)

    def field(name: str) -> Array:
        return np.asarray(item.rows[name][places], np.float64)

    def total(values: Array) -> Array:
        return np.add.reduceat(values, outputs.call_starts, axis=0)

    width = total(outputs.widths)[:, None]
    nonfinite = total(_faults(item, outputs, field("nan") + field("posinf"), field("neginf")))
    zeros = total(field("zeros")) / width
    extremes = np.maximum(field("max"), -field("min"))
    by_call = {
        "magnitude": np.maximum.reduceat(extremes, outputs.call_starts, axis=0),
        "rms": np.sqrt(total(np.square(field("norm"))) / width),
        "nonfinite": nonfinite / width,
        "zeros": zeros,
    }
    present = within[outputs.call_starts] >= 0
    by_call = {n: np.where(present, v, np.nan).astype(np.float32) for n, v in by_call.items()}
    by_call[STATE] = np.select(
        [~present, nonfinite > 0, zeros == 1],
        [CellState.NOT_COMPARED, CellState.NONFINITE, CellState.ALL_ZERO],
        CellState.DIFFERS,
    ).astype(np.uint8)
    # A module that is called several times shows its worst call.
    return {n: reduce_bins(v, outputs.call_modules, axis=0)[0] for n, v in by_call.items()}


def _faults(item: Pass, outputs: Outputs, bad: Array, low: Array) -> Array:
    """Add to the counts of NaN and Inf those of minus infinity that `health` takes for no mask."""
    meanings = np.full(len(low), "mask", object)
    for segment in np.flatnonzero(low.any(axis=1)):
        made = outputs.flow[int(outputs.tensors[segment])]
        meanings[segment] = meaning_of(made, item, outputs.flow)
    bad = bad + low * (meanings == "overflow")[:, None]
    # What may be either counts only for a token that something is wrong with.
    return np.asarray(bad + low * np.outer(meanings == "unknown", bad.any(axis=0)))
