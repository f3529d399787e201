"""Whole tensors: copied during the pass, chosen and packed after it, under one byte budget."""

from typing import Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.capture.model.anatomy import ROUTER_WIDTH
from layerdiff.capture.model.module_info import ModuleInfo
from layerdiff.capture.trace.allowance import Allowance
from layerdiff.capture.trace.views import TensorView
from layerdiff.kernels.tensors import as_matrix, isolated
from layerdiff_core.format import limits
from layerdiff_core.records import Pass, TokenFlag
from layerdiff_core.rows import BUCKETS, ROW

# Asked for by a rule; narrow enough to keep always; or held in case it leads to the first NaN.
Reason = Literal["asked", "narrow", "watched"]

_PASS_BYTES = 512 << 20  # before equal tensors are merged
_FRAME_MARGIN = 32 << 20  # for a frame's header, tokens and axes
_STORABLE = {
    torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn,
    torch.float8_e5m2, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool,
}  # fmt: skip


class Copy(NamedTuple):
    values: Tensor  # [rows, width] on the host, complete once its pass's batch is collected
    reason: Reason


class Keeper:
    """One pass's copies, by their place in the log."""

    def __init__(self, allowance: Allowance, watch: bool) -> None:
        self.copies: dict[int, Copy] = {}
        self.size = 0
        self.refused = 0
        self.watching = watch and not allowance.saw_nonfinite and allowance.left > 0
        self._allowance = allowance
        self._calls: list[list[int]] = []
        self._suspect = False

    @isolated
    def keep(self, place: int, tensor: Tensor, view: TensorView, reason: Reason) -> None:
        size = tensor.numel() * tensor.element_size()
        over_budget = reason != "narrow" and size > self._allowance.left
        if over_budget or self.size + size > _PASS_BYTES:
            self.refused += reason == "asked"
        elif size:
            values = as_matrix(tensor, view.width).to("cpu", non_blocking=True, copy=True)
            self.copies[place] = Copy(values, reason)
            self.size += size
            if reason == "watched":
                self._calls[-1].append(place)

    def begin_call(self) -> None:
        self._calls.append([])

    @isolated
    def inspect(self, output: Tensor) -> None:
        """Note whether an output may hold NaN or Inf. On a device, assume so rather than wait."""
        if not output.is_cpu:
            self._suspect = True
        elif output.is_floating_point():
            self._suspect |= not output.float().isfinite().all()

    def end_call(self) -> None:
        for place in self._calls.pop():
            if not self._suspect:
                self.size -= self.copies.pop(place).values.nbytes
        self._suspect = False


def reason_to_keep(info: ModuleInfo | None, view: TensorView, is_output: bool) -> Reason | None:
    if info is not None and info.whole:
        return "asked"
    narrow = is_output and BUCKETS < view.width <= ROUTER_WIDTH  # narrower rows are exact anyway
    return "narrow" if narrow and (view.is_integer or (info is not None and info.router)) else None


def pack(
    item: Pass,
    copies: list[tuple[int, Copy]],
    stored: dict[int, NDArray[np.int64]],
    allowance: Allowance,
) -> int:
    """Fill `item.whole` from (tensor index, copy) pairs. Return how many did not fit.

    `stored` gives the rows left of each thinned tensor.
    """
    culprits = set()
    if not allowance.saw_nonfinite and any(copy.reason == "watched" for _, copy in copies):
        culprits = _around_first_nonfinite(item)
        allowance.saw_nonfinite = bool(culprits)
    room = limits.FRAME_BYTES - _FRAME_MARGIN - len(item.rows) * ROW.itemsize
    tensors, refused = {}, set()
    for index, (values, reason) in copies:
        if str(index) in tensors or (reason == "watched" and index not in culprits):
            continue
        if index in stored:
            values = values[torch.from_numpy(stored[index])]
        values = values.contiguous() if values.dtype in _STORABLE else values.float()
        if values.nbytes > (room if reason == "narrow" else min(room, allowance.left)):
            refused.add(index)
            continue
        tensors[str(index)] = values
        room -= values.nbytes
        allowance.left -= 0 if reason == "narrow" else values.nbytes
    if tensors:
        item.whole = safetensors.torch.save(tensors)
    return len(refused)


def _around_first_nonfinite(item: Pass) -> set[int]:
    """The inputs and outputs of the first call to return NaN or Inf outside padding."""
    rows, layout = item.rows, item.layout
    if not (rows["nan"] | rows["posinf"] | rows["neginf"]).any():
        return set()
    real = (item.tokens["flags"] & TokenFlag.PADDING) == 0

    def is_nonfinite(index: int) -> bool:
        part = item.rows_of(index)
        bad = ((part["nan"] | part["posinf"] | part["neginf"]) > 0).any(axis=0)
        if (axis := layout.tensors[index].axis) >= 0:
            places = item.axes[axis][real]
            bad = bad[places[places >= 0]]
        return bool(bad.any())

    first = None
    # Calls are in order of entry: go down into the first call found for as long as a child is bad.
    for number, call in enumerate(layout.calls):
        inside = first is None or call.parent == first
        if inside and any(is_nonfinite(index) for _, index in call.outputs):
            first = number
    if first is None:
        return set()
    return {index for _, index in layout.calls[first].inputs + layout.calls[first].outputs}
