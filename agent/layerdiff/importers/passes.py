"""Turns one imported forward pass into passes that each fit a frame."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np

from layerdiff.importers.axes import Axes
from layerdiff.importers.dump import DumpError, Entry, Forward, Slots, Statistics
from layerdiff.importers.nesting import in_order_of_entry
from layerdiff.importers.statistics import statistics_row
from layerdiff_core import limits
from layerdiff_core.records import UNMAPPED, Call, Layout, Pass, Segment, TensorSpec
from layerdiff_core.rows import ROW, TOP, Rows

if TYPE_CHECKING:
    from torch import Tensor

# Half of a frame's limit, which leaves room for the layout and for one wide token.
PASS_BYTES = limits.FRAME_BYTES // 2
_LOGITS = re.compile(r"(^|[._])(lm_head|embed_out|output_layer|logits)$")


@dataclass
class WholeBudget:
    """How many more bytes of whole tensors the import keeps."""

    left: int
    refused: int = 0

    def take(self, size: int, row_size: int) -> bool:
        fits = size <= self.left and row_size <= PASS_BYTES // 2
        self.left -= size * fits
        self.refused += not fits
        return fits


@dataclass
class _Summarized:
    spec: TensorSpec
    rows: Rows
    top: Rows
    whole: "Tensor | None" = None

    @property
    def row_bytes(self) -> int:
        whole = 0 if self.whole is None else self.whole.element_size() * self.spec.width
        return ROW.itemsize + TOP.itemsize * self.spec.logits + whole


class PassBuilder:
    def __init__(self, axes: Axes, step: int, budget: WholeBudget) -> None:
        self._axes, self._step, self._budget = axes, step, budget
        self._calls: list[Call] = []
        self._tensors: list[_Summarized] = []
        self._known: dict[tuple[object, ...], int] = {}
        self._whole_row_bytes = 0

    @property
    def has_statistics(self) -> bool:
        return any(tensor.spec.statistics_only for tensor in self._tensors)

    def read(self, forward: Forward, progress: Callable[[float], None]) -> None:
        entries = list(in_order_of_entry(forward.entries))
        if len(entries) > limits.LAYOUT_CALLS:
            raise DumpError(
                f"Step {self._step} has {len(entries)} calls in one pass, and the limit is "
                f"{limits.LAYOUT_CALLS}. Dump fewer modules, or call step() after each pass."
            )
        # Outputs go first: they decide the axes, and have first claim on the budget.
        outputs = []
        for entry, _ in entries:
            outputs.append(self._add_slots(entry, entry.outputs, are_outputs=True))
            progress(len(outputs) / len(entries) / 2)
        for (entry, parent), own in zip(entries, outputs, strict=True):
            inputs = self._add_slots(entry, entry.inputs, are_outputs=False)
            context = tuple(sorted(entry.context.items()))
            name, cls = (text[: limits.MODULE_LENGTH] for text in (entry.name, entry.cls))
            self._calls.append(Call(name, cls, parent, inputs, own, entry.kind, context))
            progress(0.5 + len(self._calls) / len(entries) / 2)

    def passes(self) -> Iterator[Pass]:
        """One pass, or several that share out its tokens if it is too large for a frame."""
        tokens, axes = self._axes.tokens(), self._axes.matrix()
        costs = np.zeros(len(tokens), np.int64)
        for tensor in self._tensors:
            if tensor.spec.axis != UNMAPPED:
                costs += (axes[tensor.spec.axis] >= 0) * tensor.row_bytes
        part_of = (np.cumsum(costs) - costs) // PASS_BYTES
        for part in np.unique(part_of):
            own = axes[:, part_of == part]
            kept = [axis[axis >= 0].tolist() for axis in own]
            renumbered = np.where(own >= 0, np.cumsum(own >= 0, axis=1) - 1, -1).astype(np.int32)
            chosen = [[0] if t.spec.axis == UNMAPPED else kept[t.spec.axis] for t in self._tensors]
            pairs = list(zip(self._tensors, chosen, strict=True))
            specs = tuple(tensor.spec._replace(rows=len(rows)) for tensor, rows in pairs)
            tops = [tensor.top[rows] for tensor, rows in pairs if tensor.spec.logits]
            yield Pass(
                root="",
                step=self._step,
                layout=Layout(tuple(self._calls), specs),
                tokens=tokens[part_of == part],
                axes=renumbered,
                rows=np.concatenate([tensor.rows[rows] for tensor, rows in pairs]),
                top=np.concatenate([np.zeros(0, TOP), *tops]),
                whole=_pack_whole(pairs),
            )

    def _add_slots(
        self, entry: Entry, slots: Slots, are_outputs: bool
    ) -> tuple[tuple[str, int], ...]:
        added: list[tuple[str, int]] = []
        for slot, value in slots.items():
            if isinstance(value, Statistics):
                added.append((slot, self._add_statistics(value)))
                continue
            from layerdiff.importers.tensor_files import tensors_in

            for inner, tensor in tensors_in(value):
                if not tensor.numel():
                    continue
                path = inner if inner and slot == "0" else f"{slot}.{inner}".rstrip(".")
                needed = are_outputs and (not added or entry.kind != "module")
                logits = are_outputs and any(_LOGITS.search(name) for name in (entry.name, path))
                added.append((path, self._add_tensor(tensor, entry.per_token, needed, logits)))
        return tuple(added)

    def _add_statistics(self, given: Statistics) -> int:
        axis = self._axes.locate_statistics()
        segments = (Segment(math.prod(given.shape)),)
        spec = TensorSpec(given.dtype, given.shape, 1, segments, axis, statistics_only=True)
        return self._share(_Summarized(spec, statistics_row(given), np.zeros(0, TOP)))

    def _add_tensor(self, tensor: "Tensor", per_token: bool, needed: bool, logits: bool) -> int:
        from layerdiff.importers.tensor_files import summarize, whole_matrix

        shape = tuple(tensor.shape)
        axis, count = self._axes.locate(shape, per_token, needed)
        width = tensor.numel() // count
        logits &= axis != UNMAPPED and shape[-1:] == (width,) and tensor.is_floating_point()
        dtype = str(tensor.dtype).removeprefix("torch.")
        spec = TensorSpec(dtype, shape, count, (Segment(width),), axis, logits)
        summarized = _Summarized(spec, *summarize(tensor, width, logits))
        index = self._share(summarized)
        if self._tensors[index] is summarized and axis != UNMAPPED:
            matrix = whole_matrix(tensor, width)
            row_size = width * matrix.element_size()
            if self._budget.take(row_size * count, self._whole_row_bytes + row_size):
                summarized.whole = matrix
                self._whole_row_bytes += row_size
        return index

    def _share(self, new: _Summarized) -> int:
        """Equal rows become one tensor, which makes the edge from a producer to its consumers."""
        digest = blake2b(new.rows.tobytes(), digest_size=16).digest()
        key = (new.spec._replace(shape=(), logits=False), digest)
        index = self._known.setdefault(key, len(self._tensors))
        if index == len(self._tensors):
            self._tensors.append(new)
        elif new.spec.logits:
            known = self._tensors[index]
            known.spec, known.top = known.spec._replace(logits=True), new.top
        return index


def _pack_whole(pairs: list[tuple[_Summarized, list[int]]]) -> bytes:
    matrices = {
        index: (tensor.whole, rows)
        for index, (tensor, rows) in enumerate(pairs)
        if tensor.whole is not None and rows
    }
    if not matrices:
        return b""
    from layerdiff.importers.tensor_files import pack

    return pack(matrices)
