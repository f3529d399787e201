"""The summaries of one forward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff.kernels.lane import Lane
from layerdiff.kernels.streams import current_stream
from layerdiff.kernels.tensors import as_matrix, isolated
from layerdiff.kernels.torch_lane import TorchLane
from layerdiff_core.rows import ROW, TOP, Rows


class Batch:
    """Reduces or copies each tensor as it is added, and never waits for a device.

    A tensor is read as [values / width, width] in logical order, where a complex number is two
    values. One that cannot be read raises `UnreadableTensor` and takes no rows.
    """

    def __init__(self) -> None:
        self._row_count = self._top_count = 0
        self._lanes: dict[tuple[torch.device, Any], Lane] = {}

    def add(self, tensor: Tensor, width: int) -> int:
        """Summarize each row, and return the index of the first."""
        return self.add_columns(tensor, width, 0, width)

    def add_columns(self, tensor: Tensor, width: int, start: int, stop: int) -> int:
        """Summarize columns `start` to `stop` of each row as a row of their own."""
        first = self._row_count
        with isolated():
            matrix = as_matrix(tensor, width)[:, start:stop]
            if matrix.numel():
                self._lane(matrix).add(matrix, first)
            self._row_count += len(matrix)
        return first

    def add_logits(self, tensor: Tensor, width: int) -> int:
        """Take each row's top entries and log-sum-exp, and return the index of the first."""
        first = self._top_count
        with isolated():
            matrix = as_matrix(tensor, width)
            if matrix.numel():
                self._lane(matrix).add_logits(matrix, first)
            self._top_count += len(matrix)
        return first

    def seal(self) -> None:
        """End the pass, and start the copy to the host."""
        with isolated():
            for lane in self._lanes.values():
                lane.seal()

    def collect(self) -> tuple[Rows, Rows]:
        """The `ROW` and `TOP` arrays. This waits for the device, so keep it off the hot path."""
        rows, top = np.zeros(self._row_count, ROW), np.zeros(self._top_count, TOP)
        with isolated():
            for lane in self._lanes.values():
                lane.collect(rows, top)
        return rows, top

    def _lane(self, matrix: Tensor) -> Lane:
        key = (matrix.device, current_stream(matrix.device))
        if key not in self._lanes:
            self._lanes[key] = TorchLane(key[1])
        return self._lanes[key]
