"""Gives one imported forward pass to a `PassBuilder`."""

import math
import re
from collections.abc import Callable

import numpy as np

from layerdiff.arrays.importers.dump import DumpError, Entry, Forward, Slots, Statistics
from layerdiff.arrays.importers.nesting import in_order_of_entry
from layerdiff.arrays.importers.statistics import statistics_row
from layerdiff.arrays.passes import Array, PassBuilder, Summarized
from layerdiff.arrays.tokens import GivenTokens
from layerdiff.capture.trace.allowance import Allowance
from layerdiff.capture.trace.shapes import Axis, RowSplit
from layerdiff_core.format import limits
from layerdiff_core.naming import seed_name
from layerdiff_core.records import Call, Segment, TensorSpec
from layerdiff_core.rows import TOP, Rows

_LOGITS = re.compile(r"(^|[._])(lm_head|embed_out|output_layer|logits)$")
_MOST_ROWS = 1 << 16  # a tensor with more rows, and no tokens, is summarized as one


def start_forward(
    tokens: GivenTokens | None, step: int, index: int, whole: Allowance
) -> PassBuilder:
    """`index` counts the passes of one step."""
    # Rows that belong to no token match only between passes that had the same tokens.
    place = [seed_name(*tokens.table["name"].tolist())] if tokens else []
    place += [index] if index else []
    builder = PassBuilder("", step, tokens, allowance=whole, place=(*place,), summarizer=_summarize)
    builder.time = None
    return builder


def read_forward(builder: PassBuilder, forward: Forward, progress: Callable[[float], None]) -> None:
    entries = list(in_order_of_entry(forward.entries))
    if len(entries) > limits.LAYOUT_CALLS:
        raise DumpError(
            f"Step {builder.step} has {len(entries)} calls in one pass, and the limit is "
            f"{limits.LAYOUT_CALLS}. Dump fewer modules, or call step() after each pass."
        )
    # Outputs go first: they decide the axes, and have first claim on the budget.
    outputs, axes = [], set[Axis | None]()
    for entry, _ in entries:
        outputs.append(_add_slots(builder, entry, entry.outputs, axes))
        progress(len(outputs) / len(entries) / 2)
    for (entry, parent), own in zip(entries, outputs, strict=True):
        inputs = _add_slots(builder, entry, entry.inputs, axes)
        context = tuple(sorted(entry.context.items()))
        name, cls = (text[: limits.MODULE_LENGTH] for text in (entry.name, entry.cls))
        builder.calls.append(Call(name, cls, parent, inputs, own, entry.kind, context))
        progress(0.5 + len(builder.calls) / len(entries) / 2)


def _add_slots(
    builder: PassBuilder, entry: Entry, slots: Slots, axes: set[Axis | None]
) -> tuple[tuple[str, int], ...]:
    added: list[tuple[str, int]] = []
    are_outputs = slots is entry.outputs
    for slot, value in slots.items():
        if isinstance(value, Statistics):
            added.append((slot, builder.add_summarized(_of_statistics(value))))
            continue
        from layerdiff.arrays.importers.tensor_files import arrays_in

        for inner, array, dtype in arrays_in(value):
            path = inner if inner and slot == "0" else f"{slot}.{inner}".rstrip(".")
            split = _split(builder, array, entry.per_token)
            # Only a main output may add anonymous tokens. Other tensors can share those.
            if are_outputs and (not added or entry.kind != "module"):
                axes.add(split.token_axis)
            elif split.token_axis not in axes and split.token_axis == Axis("dump", split.rows):
                split = RowSplit(1)
            logits = are_outputs and any(_LOGITS.search(name) for name in (entry.name, path))
            whole = split.token_axis is not None
            added.append((path, builder.add_tensor(array, logits, dtype, whole=whole, split=split)))
    return tuple(added)


def _split(builder: PassBuilder, array: Array, per_token: bool) -> RowSplit:
    """Match rows to tokens only in their plain order. A dump does not say how its axes lie."""
    found = builder.split(array, last=True)
    kind = found.token_axis.kind if found.token_axis and found.order == "as_is" else ""
    if per_token and kind in ("tokens", "tail", "last"):
        return found
    rows = math.prod(array.shape[:-1])
    rows = rows if per_token and rows <= _MOST_ROWS else 1
    return RowSplit(rows, Axis("dump", rows))


def _of_statistics(given: Statistics) -> Summarized:
    """One row stands for the whole tensor. Its axis matches no real row."""
    segments = (Segment(math.prod(given.shape)),)
    spec = TensorSpec(given.dtype, given.shape, 1, segments, statistics_only=True)
    return Summarized(spec, Axis("statistics", 1), statistics_row(given), np.zeros(0, TOP))


def _summarize(matrix: Array, logits: bool) -> tuple[Rows, Rows]:
    from layerdiff.arrays.importers.tensor_files import summarize

    return summarize(matrix, logits)
