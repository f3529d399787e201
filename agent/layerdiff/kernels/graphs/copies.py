"""What a probe must know to copy rows of a tensor that Python will never see again."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np
import torch

# One line of the probes' table. Addresses and strides are in bytes.
COPY = np.dtype(
    [
        ("probe", "<i8"),  # its graph's serial times TABLE_LINES, plus its probe's first line
        ("source", "<i8"),
        ("target", "<i8"),
        ("picks", "<i8"),  # the address of the rows' numbers, or 0 for the first rows
        ("rows", "<i8"),
        ("row_bytes", "<i8"),
        # Row r starts at r // row_run * row_strides[0] + r % row_run * row_strides[1].
        ("row_run", "<i8"),
        ("row_strides", "<i8", (2,)),
        ("item_run", "<i8"),  # likewise within a row; 0 where its items are adjacent
        ("item_strides", "<i8", (2,)),
        ("item_bytes", "<i8"),
    ]
)
TABLE_LINES = 1 << 13
COPIES_PER_PROBE = 4
_Strides = tuple[int, tuple[int, int]]


class Region(NamedTuple):
    """Where a tensor lies. It does not keep the tensor alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region:
        return cls(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def transposed(self) -> Region:
        """With dimensions 1 and 2 swapped."""
        shape, strides = ((n[0], n[2], n[1], *n[3:]) for n in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def as_rows(self, width: int) -> tuple[_Strides, _Strides] | None:
        """The run and strides of its rows, and of their items. None if two levels are too few."""
        size = self.dtype.itemsize
        levels: list[tuple[int, int]] = []
        for count, stride in zip(self.shape, self.strides, strict=True):
            if levels and levels[-1][1] == count * stride * size:
                levels[-1] = levels[-1][0] * count, stride * size
            elif count > 1:
                levels.append((count, stride * size))
        items: list[tuple[int, int]] = []
        while (left := width // prod(count for count, _ in items)) > 1:
            count, stride = levels.pop()
            if count > left:
                levels.append((count // left, stride * left))
            if max(count, left) % min(count, left):
                return None
            items.insert(0, (min(count, left), stride))
        if len(levels) > 2 or len(items) > 2:
            return None
        adjacent = items in ([], [(width, size)])
        return _two_levels(levels), (0, (0, 0)) if adjacent else _two_levels(items)


def _two_levels(levels: list[tuple[int, int]]) -> _Strides:
    (_, outer), (run, inner) = [(1, 0)] * (2 - len(levels)) + levels
    return run, (outer, inner)
