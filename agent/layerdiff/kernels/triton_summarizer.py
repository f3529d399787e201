"""For a GPU: one fused launch for each tensor, into a buffer that is allocated ahead."""

from typing import Any

import torch
from torch import Tensor

from layerdiff.kernels.streams import on_stream
from layerdiff.kernels.tensors import isolated
from layerdiff.kernels.torch_ops import ROW_WORDS
from layerdiff.kernels.torch_summarizer import Section, TorchSummarizer
from layerdiff.kernels.triton_trial import KERNELS, FusedKernel
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.rows import Rows

# The others are rare among activations, and each dtype costs a compilation.
_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8}
_WIDEST = 1 << 27  # the kernel counts eighths of a row in 32 bits
_BUFFER_ROWS = 1 << 15  # 6.5 MB, which holds a decode step of 32 sequences


class TritonSummarizer(TorchSummarizer):
    def __init__(self, device: torch.device, stream: Any) -> None:
        super().__init__(stream)
        self._device = device
        self._fused = Section()
        self._row_sections.append(self._fused)
        self._used = self._capacity = 0  # rows of the last buffer

    def add(self, tensor: Tensor, width: int, start: int, stop: int, first: int) -> None:
        kernel = self._kernel(tensor.dtype)
        if not (kernel and kernel.trusted and width <= _WIDEST):
            super().add(tensor, width, start, stop, first)
            return
        count = tensor.numel() // width
        if self._used + count > self._capacity:
            self._start_buffer(max(count, _BUFFER_ROWS))
        if tensor.dtype is torch.bool:
            tensor = isolated(tensor.view)(torch.uint8)
        arguments = (tensor, self._fused.parts[-1], self._used, width, start, stop)
        try:
            if self._stream is None or torch.cuda.current_device() == self._device.index:
                kernel.launch(*arguments)
            else:
                with on_stream(self._stream):  # Triton launches on the current device
                    kernel.launch(*arguments)
        except Exception as error:
            pass_on_interrupt(error)
            kernel.give_up(f"{type(error).__name__}: {error}")
            super().add(tensor, width, start, stop, first)
            return
        self._used += count
        self._fused.places.append((first, count))

    def seal(self) -> None:
        self._trim_buffer()
        super().seal()

    def collect(self, rows: Rows, top: Rows) -> None:
        super().collect(rows, top)
        for kernel in list(KERNELS.values()):
            kernel.judge()

    def _kernel(self, dtype: torch.dtype) -> FusedKernel | None:
        dtype = torch.uint8 if dtype is torch.bool else dtype
        kernel = KERNELS.get((self._device, dtype))
        if kernel is None and dtype in _DTYPES:
            kernel = KERNELS[self._device, dtype] = FusedKernel(self._device, dtype, self._stream)
        return kernel

    @isolated
    def _start_buffer(self, capacity: int) -> None:
        buffer = torch.empty(capacity * ROW_WORDS, dtype=torch.int32, device=self._device)
        self._trim_buffer()
        self._fused.parts.append(buffer)
        self._used, self._capacity = 0, capacity

    def _trim_buffer(self) -> None:
        if self._fused.parts:
            self._fused.parts[-1] = self._fused.parts[-1][: self._used * ROW_WORDS]
