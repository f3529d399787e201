"""A pass's layout while it is being worked out, and what is kept to use it again."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.contents import Contents
from layerdiff.capture.context import Context
from layerdiff.capture.forms import Axis, Form
from layerdiff.capture.sites import Site
from layerdiff.capture.tokens import Places
from layerdiff_core import limits
from layerdiff_core.records import Call, Layout, Segment, TensorSpec


class Source(NamedTuple):
    """The rows of an earlier pass's output."""

    width: int
    hashes: NDArray[np.uint64]
    places: Places


@dataclass(eq=False, slots=True)
class Node:
    """A tensor of the layout."""

    index: int
    form: Form
    contents: list[int]  # the whole row's, then its segments'
    axis: Axis | None
    top: int = -1  # its first entry among the tape's
    is_memory: bool = False  # an encoder's result, as a decoder sees it


@dataclass(eq=False, slots=True)
class CallNode:
    index: int
    site: Site
    parent: "CallNode | None"
    in_tower: bool
    depth: int
    context: Context = ()
    inputs: list[tuple[str, Node]] = field(default_factory=list)
    outputs: list[tuple[str, Node]] = field(default_factory=list)


@dataclass(eq=False)
class Plan:
    layout: Layout
    nodes: list[Node]
    axes: list[Axis]
    found: list[Places]  # for the axes of kind "found"; a plan that has any fits one pass only
    node_at: dict[int, int]  # by place in the log
    last_outputs: list[Node]
    # Pairs of rows whose hashes differed. Where they are equal, rows may have been picked.
    probes: tuple[NDArray[np.int64], NDArray[np.int64]]

    def fits(self, contents: Contents) -> bool:
        return not (contents.hashes[self.probes[0]] == contents.hashes[self.probes[1]]).any()


def spec_of(node: Node, axis: int) -> TensorSpec:
    form, split = node.form, node.form.split
    return TensorSpec(
        dtype=str(form.dtype).removeprefix("torch."),
        shape=form.shape,
        rows=form.cut.rows,
        segments=(split and split.segments) or (Segment(form.width),),
        axis=axis,
        logits=form.logits,
        placement=split.placement if split else "",
    )


def call_of(call: CallNode) -> Call:
    parent = call.parent
    while parent is not None and parent.depth >= limits.CALL_DEPTH:
        parent = parent.parent
    return Call(
        module=call.site.path,
        cls=call.site.cls,
        parent=-1 if parent is None else parent.index,
        inputs=tuple((slot, node.index) for slot, node in call.inputs),
        outputs=tuple((slot, node.index) for slot, node in call.outputs),
        kind=call.site.kind,
        context=call.context,
    )
