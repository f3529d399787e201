"""A pass's layout while it is being worked out, and what is kept to use it again."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.assemble.distinct import DistinctTensors
from layerdiff.capture.model.module_info import ModuleInfo
from layerdiff.capture.state.context import Context
from layerdiff.capture.trace.shapes import Axis
from layerdiff.capture.trace.tokens import Places
from layerdiff.capture.trace.views import TensorView
from layerdiff_core.format import limits
from layerdiff_core.records import Call, Layout, Segment, TensorSpec


class Source(NamedTuple):
    """The rows of an earlier pass's output."""

    width: int
    hashes: NDArray[np.uint64]
    places: Places


@dataclass(eq=False, slots=True)
class PlannedTensor:
    """A tensor of the layout."""

    index: int
    view: TensorView
    contents: list[int]  # the whole row's, then its segments'
    axis: Axis | None
    top: int = -1  # its first entry among the tape's
    is_memory: bool = False  # an encoder's result, as a decoder sees it


@dataclass(eq=False, slots=True)
class PlannedCall:
    index: int
    info: ModuleInfo
    parent: "PlannedCall | None"
    in_tower: bool
    depth: int
    context: Context = ()
    has_choices: bool = False  # a child has returned integers, as a router does
    inputs: list[tuple[str, PlannedTensor]] = field(default_factory=list)
    outputs: list[tuple[str, PlannedTensor]] = field(default_factory=list)


@dataclass(eq=False)
class Plan:
    layout: Layout
    tensors: list[PlannedTensor]
    axes: list[Axis]
    found: list[Places]  # for the axes of kind "found"; a plan that has any fits one pass only
    tensor_at: dict[int, int]  # by place in the log
    last_outputs: list[PlannedTensor]
    # Pairs of rows whose hashes differed. The plan fits a later pass only if they differ again.
    probes: tuple[NDArray[np.int64], NDArray[np.int64]]

    def fits(self, contents: DistinctTensors) -> bool:
        return not (contents.hashes[self.probes[0]] == contents.hashes[self.probes[1]]).any()


def spec_of(tensor: PlannedTensor, axis: int) -> TensorSpec:
    view, sharding = tensor.view, tensor.view.sharding
    return TensorSpec(
        dtype=str(view.dtype).removeprefix("torch."),
        shape=view.shape,
        rows=view.split.rows,
        segments=(sharding and sharding.segments) or (Segment(view.width),),
        axis=axis,
        logits=view.logits,
        placement=sharding.placement if sharding else "",
    )


def call_of(call: PlannedCall) -> Call:
    parent = call.parent
    while parent is not None and parent.depth >= limits.CALL_DEPTH:
        parent = parent.parent
    return Call(
        module=call.info.path,
        cls=call.info.cls,
        parent=-1 if parent is None else parent.index,
        inputs=tuple((slot, tensor.index) for slot, tensor in call.inputs),
        outputs=tuple((slot, tensor.index) for slot, tensor in call.outputs),
        kind=call.info.kind,
        context=call.context,
    )
