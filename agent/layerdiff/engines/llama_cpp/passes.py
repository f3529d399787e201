"""Makes passes of the rows that the program posts for one kind of graph."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff.arrays.passes import PassBuilder, Summarized
from layerdiff.arrays.stream import start_pass
from layerdiff.arrays.tokens import GivenTokens
from layerdiff.capture.hooks.wanted import passes_filter
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.state import control
from layerdiff.capture.stream import writer
from layerdiff.capture.trace.allowance import Allowance
from layerdiff.capture.trace.shapes import TOKENS, Subset
from layerdiff.capture.trace.tokens import Picks
from layerdiff.engines.llama_cpp.channel import DTYPES, SHAPE, SKIP, SUMMARY, WHOLE, Event
from layerdiff.engines.llama_cpp.sequences import MicroBatch
from layerdiff.engines.llama_cpp.wiring import Module, Wiring
from layerdiff_core.format.whole import packed
from layerdiff_core.records import Call, Pass, Segment, TensorSpec
from layerdiff_core.rows import ROW, TOP

_REMEMBERED_STEPS = 64
_WIDEST_ROUTER = 512


class Posted(NamedTuple):
    """The parts of a ROWS event."""

    outputs: NDArray[np.int32]  # the tokens that go on to the logits
    shapes: NDArray[np.void]
    data: memoryview  # summaries, then top logits, then whole tensors


class _Places(NamedTuple):
    """Where the posted data has a pass's parts, if every tensor has a row for each token."""

    rows: NDArray[np.intp]
    top: int
    wholes: dict[int, tuple[int, Any, tuple[int, int]]]  # offset, dtype and shape, by tensor


@dataclass
class _Ready:
    """A finished pass, in the form that the writer takes."""

    item: Pass
    stray: bool = False

    @property
    def nbytes(self) -> int:
        return self.item.rows.nbytes + len(self.item.whole)

    def join(self, other: object) -> bool:
        return False

    def finish(self, allowance: Allowance) -> tuple[list[Pass], int]:
        return [self.item], 0


class PassMaker:
    """For one wiring, under one choice of modules."""

    def __init__(self, root: str, wiring: Wiring, taps: int, choice: control.Choice) -> None:
        self.wiring, self.choice, self.wants = wiring, choice, np.full(taps, SKIP, np.uint8)
        self.root = root
        self._modules = [
            module
            for module in wiring.modules
            if control.is_chosen(module.path, module.cls, choice.include, choice.exclude)
        ]
        self.wants[[tap for each in self._modules for tap in _taps(each)]] = SUMMARY
        whole = (m for m in self._modules if choice.full and choice.full.matches(m.path, m.cls))
        self.wants[[tap for each in whole for tap in _taps(each)]] = WHOLE
        self._steps: dict[bytes, tuple[Pass, _Places]] = {}  # decode steps, by their shapes

    def record(self, event: Event, batch: MicroBatch) -> None:
        _, tokens, outputs, step, _ = event.values
        start = 4 * (tokens + outputs)
        posted = Posted(
            np.frombuffer(event.data, np.int32, outputs, 4 * tokens),
            np.frombuffer(event.data, SHAPE, len(self.wants), start),
            memoryview(event.data)[start + len(self.wants) * SHAPE.itemsize :],
        )
        choice = self.choice
        # Laying out a pass takes longer than a small model's decode step, so those reuse a layout.
        repeats = tokens == outputs == len(batch.sampled) and all(batch.sampled)
        repeats &= not (choice.filter or choice.full or choice.one_in > 1)
        repeats &= tokens <= (choice.pass_tokens or tokens)
        if repeats and (known := self._steps.get(posted.shapes.tobytes())):
            writer.current().add_built(_Ready(_repeated(*known, posted, batch, step, event.time)))
            return
        builder, places = self._build(posted, batch, step)
        builder.time = event.time
        if repeats and len(made := list(builder.passes())) == 1:
            if len(self._steps) == _REMEMBERED_STEPS:
                self._steps.clear()
            self._steps[posted.shapes.tobytes()] = made[0], places
            writer.current().add_built(_Ready(replace(made[0])))
        else:
            writer.current().add_built(builder)

    def _build(self, posted: Posted, batch: MicroBatch, step: int) -> tuple[PassBuilder, _Places]:
        tokens, shapes = len(batch.table), posted.shapes.tolist()
        sampled = None if all(batch.sampled) else np.array(batch.sampled)
        given = GivenTokens(batch.table, Grid(1, tokens), sampled, is_packed=True)
        builder = start_pass(self.root, step, given)
        builder.requests, builder.schedule = batch.requests, batch.schedule
        late = Subset(TOKENS, len(posted.outputs))
        builder.picks[late] = Picks(posted.outputs.astype(np.int64), np.unique(posted.outputs))

        starts = np.cumsum([0, *posted.shapes["rows"].tolist()])
        summaries = np.frombuffer(posted.data, ROW, starts[-1])
        logits = self.wiring.logits
        top = np.frombuffer(posted.data, TOP, shapes[logits][0] * (logits >= 0), summaries.nbytes)
        wholes, at = {}, summaries.nbytes + top.nbytes
        for tap in np.flatnonzero(posted.shapes["is_whole"]).tolist():
            rows, width, code, _ = shapes[tap]
            dtype = np.dtype("uint16" if DTYPES[code] == "bfloat16" else DTYPES[code])
            wholes[tap], at = (at, dtype, (rows, width)), at + rows * width * dtype.itemsize

        numbers: dict[int, int] = {}  # each tap's tensor
        kept = {}

        def tensor_of(tap: int) -> int:
            if tap not in numbers:
                numbers[tap], (rows, width, code, _) = len(numbers), shapes[tap]
                dtype = self.wiring.rounded.get(tap, DTYPES[code])
                spec = TensorSpec(
                    dtype, (rows, width), rows, (Segment(width),), logits=tap == logits
                )
                axis = TOKENS if rows == tokens else TOKENS._replace(subset=late)
                own = summaries[starts[tap] : starts[tap + 1]]
                builder.tensors.append(Summarized(spec, axis, own, top[: rows * spec.logits]))
                if tap in wholes and self.wants[tap] != WHOLE and width <= _WIDEST_ROUTER:
                    builder.tensors[-1].whole = _matrix(posted.data, *wholes[tap])
                    kept[numbers[tap]] = wholes[tap]
                elif tap in wholes:
                    builder.keep_whole(builder.tensors[-1], _matrix(posted.data, *wholes[tap]))
                else:
                    builder.refused += int(self.wants[tap] == WHOLE)
            return numbers[tap]

        calls: dict[Module | None, int] = {None: -1}
        for module in self._modules:
            # A micro-batch with no output stops before the last layer's end.
            was_read = any(shapes[tap][0] for tap in _taps(module)) or not _taps(module)
            if was_read and passes_filter(module.path, module.cls, step, ()):
                parent = module.parent
                while parent is not None and parent not in calls:
                    parent = parent.parent
                inputs, outputs = (
                    tuple((slot, tensor_of(tap)) for slot, tap in slots if shapes[tap][0])
                    for slots in (module.inputs, module.outputs)
                )
                calls[module] = len(builder.calls)
                builder.calls.append(Call(module.path, module.cls, calls[parent], inputs, outputs))
        order = (starts[list(numbers)][:, None] + np.arange(tokens)).reshape(-1)
        return builder, _Places(order, summaries.nbytes, kept)


def _taps(module: Module) -> list[int]:
    return [tap for _, tap in module.inputs + module.outputs]


def _matrix(data: memoryview, offset: int, dtype: Any, shape: tuple[int, int]) -> NDArray[Any]:
    return np.frombuffer(data, dtype, shape[0] * shape[1], offset).reshape(shape)


def _repeated(
    first: Pass, known: _Places, posted: Posted, batch: MicroBatch, step: int, time: float
) -> Pass:
    summaries = np.frombuffer(posted.data, (np.void, ROW.itemsize), known.top // ROW.itemsize)
    wholes = {n: (_matrix(posted.data, *place), False) for n, place in known.wholes.items()}
    return replace(
        first,
        step=step,
        time=time,
        tokens=batch.table,
        requests=batch.requests,
        schedule=batch.schedule,
        rows=summaries[known.rows].view(ROW),
        top=np.frombuffer(posted.data, TOP, len(first.top), known.top).copy(),
        whole=packed(wholes),
    )
