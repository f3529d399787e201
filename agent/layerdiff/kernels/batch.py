"""The summaries of one forward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff.kernels.choice import new_results, new_summarizer
from layerdiff.kernels.streams import current_stream, stream_key
from layerdiff.kernels.tensors import contiguous_pieces, is_simple, isolated, picked_rows, plain
from layerdiff.kernels.torch_summarizer import TorchSummarizer
from layerdiff_core.rows import ROW, TOP, Rows

_ON_CPU = torch.device("cpu"), None  # the key of its summarizer


class Batch:
    """Reduces or copies each tensor as it is added, and never waits for a device.

    A tensor is read as [values / width, width] in logical order, where a complex number is two
    values. An empty one takes no rows. One that cannot be read raises `UnreadableTensor`.
    """

    def __init__(self) -> None:
        self.results = new_results()
        self._summarizers: dict[tuple[torch.device, Any], TorchSummarizer] = {}

    def add(self, tensor: Tensor, width: int) -> int:
        """Summarize each row, and return the index of the first."""
        first = self.results.add(tensor, width, 0, width)
        return first if first >= 0 else self._add_rows(tensor, width, 0, width)

    def add_columns(self, tensor: Tensor, width: int, start: int, stop: int) -> int:
        """Summarize columns `start` to `stop` of each row as a row of their own."""
        first = self.results.add(tensor, width, start, stop)
        return first if first >= 0 else self._add_rows(tensor, width, start, stop)

    def add_picked(self, tensor: Tensor, width: int, picks: Tensor) -> int:
        """Summarize only the rows whose numbers are in `picks`, which is on the same device."""
        if tensor.is_cpu or not is_simple(tensor):
            return self.add(picked_rows(tensor, width, picks), width)
        first = self.results.reserve_rows(len(picks))
        self._summarizer(tensor).add_picked(tensor, width, picks, first)
        return first

    @property
    def rows(self) -> int:
        return int(self.results.reserve_rows(0))

    @property
    def nbytes(self) -> int:
        return self.rows * ROW.itemsize

    def add_logits(self, tensor: Tensor, width: int) -> int:
        """Take each row's top entries and log-sum-exp, and return the index of the first."""
        if (first := self.results.add_logits(tensor, width)) >= 0:
            return first
        return self._add_other_logits(tensor, width)

    @isolated
    def _add_other_logits(self, tensor: Tensor, width: int) -> int:
        values = plain(tensor)
        if (first := self.results.add_logits(values, width)) >= 0:
            return first
        place = first = self.results.reserve_top(_count_rows(values, width, 0, width))
        for piece in contiguous_pieces(values, width):
            self._summarizer(piece).add_logits(piece, width, place)
            place += piece.numel() // width
        return first

    def find_repeat(self, tensor: Tensor, width: int) -> int:
        """Where the rows of an equal tensor start, if that is cheap to see. Otherwise -1."""
        summarizer = self._summarizers.get(_ON_CPU)
        return summarizer.find_repeat(tensor, width) if summarizer else -1

    def seal(self) -> None:
        """End the pass, and start the copy to the host."""
        for summarizer in self._summarizers.values():
            isolated(summarizer.seal)()

    def collect(self) -> tuple[Rows, Rows]:
        """The `ROW` and `TOP` arrays, once. It waits for the device, so no hook may call it."""
        row_bytes, top_bytes = self.results.take()
        rows, top = np.frombuffer(row_bytes, ROW), np.frombuffer(top_bytes, TOP)
        for summarizer in self._summarizers.values():
            isolated(summarizer.collect)(rows, top)
        self._summarizers.clear()
        return rows, top

    def _add_rows(self, tensor: Tensor, width: int, start: int, stop: int) -> int:
        if is_simple(tensor):
            first = self.results.reserve_rows(_count_rows(tensor, width, start, stop))
            self._summarizer(tensor).add(tensor, width, start, stop, first)
            return first
        return self._add_other(tensor, width, start, stop)

    @isolated
    def _add_other(self, tensor: Tensor, width: int, start: int, stop: int) -> int:
        values = plain(tensor)
        if (first := self.results.add(values, width, start, stop)) >= 0:
            return first
        place = first = self.results.reserve_rows(_count_rows(values, width, start, stop))
        for piece in contiguous_pieces(values, width):
            self._summarizer(piece).add(piece, width, start, stop, place)
            place += piece.numel() // width
        return first

    def _summarizer(self, tensor: Tensor) -> TorchSummarizer:
        device = tensor.device
        key = (device, None if tensor.is_cpu else stream_key(device))
        summarizer = self._summarizers.get(key)
        if summarizer is None:
            summarizer = self._summarizers[key] = new_summarizer(device, current_stream(device))
        return summarizer


def _count_rows(tensor: Tensor, width: int, start: int, stop: int) -> int:
    count = tensor.numel()
    if count and (not 0 <= start < stop <= width or count % width):
        raise ValueError(f"{count} values have no columns {start} to {stop} in rows of {width}.")
    return count and count // width
