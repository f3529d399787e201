"""The float tensors of a layout: which code made each, and what that code could read."""

from dataclasses import dataclass, field

from layerdiff_analysis.read.sites import entries_and_exits
from layerdiff_core.records import Call, Layout, TensorSpec


@dataclass(eq=False)
class Made:
    tensor: int
    spec: TensorSpec
    seen_at: Call  # the call whose input or output it first was
    owner: Call | None  # whose own code made it; None if it came from outside
    is_main: bool  # it is the first output of `seen_at`
    from_leaf: bool  # it is an output of a call with no recorded children
    inputs: list[int]  # the owner's float inputs
    results: list[int]  # the main outputs of the owner's children so far
    readers: list[Call] = field(default_factory=list)


def flow_of(layout: Layout) -> dict[int, Made]:
    """By tensor, in the order in which they were made."""
    made: dict[int, Made] = {}
    results: dict[int, list[int]] = {}
    parents = {call.parent for call in layout.calls}
    for index, is_output in entries_and_exits(layout):
        call = layout.calls[index]
        at = index if is_output else call.parent
        owner = layout.calls[at] if at >= 0 else None
        for number, (_, tensor) in enumerate(call.outputs if is_output else call.inputs):
            spec, is_main = layout.tensors[tensor], is_output and number == 0
            if not spec.rows or "float" not in spec.dtype:
                continue
            if tensor not in made:
                inputs = [t for _, t in owner.inputs if t in made] if owner else []
                from_leaf = is_output and index not in parents
                earlier = list(results.get(at, ())) if owner else []
                made[tensor] = Made(tensor, spec, call, owner, is_main, from_leaf, inputs, earlier)
            if is_main:
                results.setdefault(call.parent, []).append(tensor)
            elif not is_output:
                made[tensor].readers.append(call)
    return made
