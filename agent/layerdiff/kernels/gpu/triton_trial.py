"""The self-test of the Triton kernel: on each device and dtype it must match the torch path.

The trial is queued in the first hook and judged on the background thread, so no hook waits for the
device. Until it is passed, real tensors take the torch path.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff.kernels import torch_ops
from layerdiff.kernels.streams import Download, on_stream
from layerdiff.kernels.tensors import isolated
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once
from layerdiff_core.rows import ROW, Rows

_SAMPLE_ROWS, _SAMPLE_WIDTH = 4, 2560
_UNALIGNED = 3  # rows that start at this column take the kernel's general path
# The others are rare among activations, and each dtype costs a compilation.
DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8}
# Weights have these too. Triton reads them from compute capability 8.9 on.
FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}
WIDEST = 1 << 27  # the kernel counts eighths of a row in 32 bits
Columns = tuple[int, int, int]  # a row's width, and the start and stop of the part to summarize
OPTIONS = {"LINES": 4, "num_warps": 4}


class FusedKernel:
    """The kernel for one dtype on one device."""

    @isolated
    def __init__(self, device: torch.device, dtype: torch.dtype, stream: Any) -> None:
        self.trusted = False
        self._name = f"{str(dtype).removeprefix('torch.')} on {device}"
        self._trial: Download | None = None
        self._spans_kernel: Any = None
        try:
            with on_stream(stream):
                self._trial = Download(self._run_both(sample_rows(device, dtype)), stream)
        except Exception as error:  # Triton needs a compiler, a driver and a cache folder
            pass_on_interrupt(error)
            self.give_up(f"{type(error).__name__}: {str(error)[-300:]}")

    def launch(
        self,
        tensor: Tensor,
        results: Tensor,
        first: int,
        columns: Columns,
        picks: Tensor | None = None,
        as_one_row: bool = False,
    ) -> None:
        width, start, stop = columns
        grid = (tensor.numel() // width if picks is None else len(picks), 1, 1)
        address = 0 if picks is None else picks.data_ptr()
        sizes = (width, start, stop - start, width * as_one_row)
        self._kernel[grid](tensor, address, results, first, *sizes, OPTIONS["LINES"])

    def launch_spans(self, typed: Tensor, spans: Tensor, results: Tensor, rows: int) -> None:
        """Summarize many tensors of the dtype of `typed`. None has more rows than `rows`."""
        self._spans_kernel[rows, len(spans), 1](typed, spans, results, OPTIONS["LINES"])

    @isolated
    def try_spans(self, device: torch.device, dtype: torch.dtype) -> None:
        """Put `launch_spans` on trial too. This waits for the device."""
        from layerdiff.kernels.gpu.triton_kernel import summarize_spans

        self.judge()
        if self.trusted and self._spans_kernel is None:
            sample = sample_rows(device, dtype)
            span = [sample.data_ptr(), sample[0].nbytes, _SAMPLE_WIDTH, _SAMPLE_ROWS, 0]
            spans, expected = torch.tensor([span], device=device), torch_ops.summarize(sample)
            results = torch.zeros_like(expected)
            compiled = summarize_spans[1, 1](sample, spans, results, **OPTIONS)
            self._spans_kernel = summarize_spans if compiled is None else compiled
            self.launch_spans(sample, spans, results, _SAMPLE_ROWS)
            if not agree(*(n.cpu().numpy().view(ROW)[:, 0] for n in (results, expected))):
                self.give_up("its results on a stage differ from those of torch operators")

    def judge(self) -> None:
        """Wait for the trial, if it is still open."""
        trial, self._trial = self._trial, None
        if trial:
            fused, expected = trial.result().view(ROW).reshape(2, -1)
            self.trusted = agree(fused, expected)
            if not self.trusted:
                self.give_up("its results differ from those of torch operators")

    def give_up(self, reason: str) -> None:
        self.trusted = False
        warn_once(
            "triton",
            f"The Triton kernel is not used for {self._name} ({reason}). "
            "Summaries use torch operators, which are slower.",
        )

    def _run_both(self, sample: Tensor) -> Tensor:
        from layerdiff.kernels.gpu.triton_kernel import summarize_rows

        picks = torch.arange(_SAMPLE_ROWS - 1, -1, -1, device=sample.device)
        parts = (sample[picks], sample[:, _UNALIGNED:].contiguous())
        expected = torch.cat([torch_ops.summarize(part) for part in parts])
        results = torch.zeros_like(expected)
        # The first launch compiles. What it returns launches in a fraction of the time.
        compiled = summarize_rows[(1,)](sample, 0, results, 0, 0, 0, 1, 0, **OPTIONS)
        self._kernel = summarize_rows if compiled is None else compiled
        self.launch(sample, results, 0, (_SAMPLE_WIDTH, 0, _SAMPLE_WIDTH), picks)
        self.launch(sample, results, _SAMPLE_ROWS, (_SAMPLE_WIDTH, _UNALIGNED, _SAMPLE_WIDTH))
        return torch.cat([results, expected]).view(-1)


def kernel_for(device: torch.device, dtype: torch.dtype, stream: Any) -> FusedKernel | None:
    """The first call compiles the kernel and queues its trial."""
    dtype = torch.uint8 if dtype is torch.bool else dtype
    kernel = KERNELS.get((device, dtype))
    if kernel is None and (dtype in DTYPES or (dtype in FLOAT8 and _reads_float8(device))):
        kernel = KERNELS[device, dtype] = FusedKernel(device, dtype, stream)
    return kernel


def compile_kernels(device: torch.device, stream: Any) -> None:
    """Compile and try the kernel for every dtype now. This waits for the device."""
    for dtype in DTYPES | FLOAT8:
        if (kernel := kernel_for(device, dtype, stream)) is not None:
            kernel.judge()


def _reads_float8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def sample_rows(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Rows with every kind of value, made without touching the host's random numbers."""
    index = torch.arange(_SAMPLE_ROWS * _SAMPLE_WIDTH, device=device).view(_SAMPLE_ROWS, -1)
    sample = (index * index % 251 - 125).float() * 0.37
    if dtype not in FLOAT8:  # few operators take float8, so it is converted last
        sample = sample.to(dtype)
    if dtype.is_floating_point:
        specials = [float("nan"), float("inf"), -float("inf"), -0.0, torch.finfo(dtype).min]
    else:
        specials = [0, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for place, special in enumerate(specials):
        sample[1, place :: 97 + place].fill_(special)
    sample[2].fill_(specials[0])
    return sample.to(dtype)


def agree(found: Rows, expected: Rows) -> bool:
    exact = ("hash", "min", "max", "nan", "posinf", "neginf", "zeros", "masked", "reserved")
    if not all(np.array_equal(found[name], expected[name]) for name in exact):
        return False
    limit = 1e-4 * expected["norm"]
    sums = ("norm", "buckets", "bands")
    return all((limit >= np.abs(found[name] - expected[name]).T).all() for name in sums)


# Shared by every pass of the process.
KERNELS: dict[tuple[torch.device, torch.dtype], FusedKernel] = {}
