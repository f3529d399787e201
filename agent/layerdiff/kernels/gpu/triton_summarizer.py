"""For a GPU: one fused launch for each tensor, into a buffer that is allocated ahead."""

from typing import Any

import torch
from torch import Tensor

from layerdiff.kernels.gpu.triton_trial import KERNELS, WIDEST, Columns, kernel_for
from layerdiff.kernels.streams import on_stream
from layerdiff.kernels.tensors import isolated
from layerdiff.kernels.torch_ops import ROW_WORDS
from layerdiff.kernels.torch_summarizer import Section, TorchSummarizer
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.rows import Rows

_BUFFER_ROWS = 1 << 15  # 6.5 MB, which holds a decode step of 32 sequences


class TritonSummarizer(TorchSummarizer):
    def __init__(self, device: torch.device, stream: Any) -> None:
        super().__init__(stream)
        self._device = device
        self._fused = Section()
        self._row_sections.append(self._fused)
        self._used = self._capacity = 0  # rows of the last buffer

    def add(self, tensor: Tensor, width: int, start: int, stop: int, first: int) -> None:
        if not self._launch(tensor, (width, start, stop), first, None):
            super().add(tensor, width, start, stop, first)

    def add_picked(self, tensor: Tensor, width: int, picks: Tensor, first: int) -> None:
        if not self._launch(tensor, (width, 0, width), first, picks):
            super().add_picked(tensor, width, picks, first)

    def seal(self) -> None:
        self._trim_buffer()
        super().seal()

    def collect(self, rows: Rows, top: Rows) -> None:
        super().collect(rows, top)
        for kernel in list(KERNELS.values()):
            kernel.judge()

    def _launch(self, tensor: Tensor, columns: Columns, first: int, picks: Tensor | None) -> bool:
        kernel = kernel_for(self._device, tensor.dtype, self._stream)
        if not (kernel and kernel.trusted and columns[0] <= WIDEST):
            return False
        count = tensor.numel() // columns[0] if picks is None else len(picks)
        if self._used + count > self._capacity:
            self._start_buffer(max(count, _BUFFER_ROWS))
        if tensor.dtype is torch.bool:
            tensor = isolated(tensor.view)(torch.uint8)
        arguments = (tensor, self._fused.parts[-1], self._used, columns, picks)
        try:
            if self._stream is None or torch.cuda.current_device() == self._device.index:
                kernel.launch(*arguments)
            else:
                with on_stream(self._stream):  # Triton launches on the current device
                    kernel.launch(*arguments)
        except Exception as error:
            pass_on_interrupt(error)
            kernel.give_up(f"{type(error).__name__}: {error}")
            return False
        self._used += count
        self._fused.places.append((first, count))
        return True

    @isolated
    def _start_buffer(self, capacity: int) -> None:
        buffer = torch.empty(capacity * ROW_WORDS, dtype=torch.int32, device=self._device)
        self._trim_buffer()
        self._fused.parts.append(buffer)
        self._used, self._capacity = 0, capacity

    def _trim_buffer(self) -> None:
        if self._fused.parts:
            self._fused.parts[-1] = self._fused.parts[-1][: self._used * ROW_WORDS]
