"""The Triton kernel earns its use on each device and dtype by matching the torch path.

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

_PROBE_ROWS, _PROBE_WIDTH, _PROBE_START = 4, 2503, 3


class FusedKernel:
    """The kernel for one dtype on one device."""

    @isolated
    def __init__(self, device: torch.device, dtype: torch.dtype, stream: Any) -> None:
        self.trusted = False
        self._name = f"{str(dtype).removeprefix('torch.')} on {device}"
        self._trial: Download | None = None
        try:
            with on_stream(stream):
                self._trial = Download(self._run_both(_probe(device, dtype)), stream)
        except Exception as error:  # Triton needs a compiler, a driver and a cache folder
            pass_on_interrupt(error)
            self.give_up(f"{type(error).__name__}: {str(error)[-300:]}")

    def launch(
        self, tensor: Tensor, results: Tensor, first: int, width: int, start: int, stop: int
    ) -> None:
        grid = (tensor.numel() // width, 1, 1)
        self._kernel[grid](tensor, results, first, width, start, stop - start)

    def judge(self) -> None:
        """Wait for the trial, if it is still open."""
        trial, self._trial = self._trial, None
        if trial:
            fused, expected = trial.result().view(ROW).reshape(2, -1)
            self.trusted = _agree(fused, expected)
            if not self.trusted:
                self.give_up("its results differ from those of torch operators")

    def give_up(self, reason: str) -> None:
        self.trusted = False
        warn_once(
            "triton",
            f"The Triton kernel is not used for {self._name} ({reason}). "
            "Summaries use torch operators, which are slower.",
        )

    def _run_both(self, probe: Tensor) -> Tensor:
        from layerdiff.kernels.triton_kernel import summarize_rows

        expected = torch_ops.summarize(probe[:, _PROBE_START:].contiguous())
        results = torch.zeros_like(expected)
        # The first launch compiles. What it returns launches in a fraction of the time.
        compiled = summarize_rows[(1,)](probe, results, 0, _PROBE_WIDTH, 0, _PROBE_WIDTH)
        self._kernel = summarize_rows if compiled is None else compiled
        self.launch(probe, results, 0, _PROBE_WIDTH, _PROBE_START, _PROBE_WIDTH)
        return torch.cat([results, expected]).view(-1)


def _probe(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Rows with every kind of value, made without touching the host's random numbers."""
    index = torch.arange(_PROBE_ROWS * _PROBE_WIDTH, device=device).view(_PROBE_ROWS, -1)
    probe = ((index * index % 251 - 125).float() * 0.37).to(dtype)
    if dtype.is_floating_point:
        specials = [float("nan"), float("inf"), -float("inf"), -0.0, torch.finfo(dtype).min]
    else:
        specials = [0, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for place, special in enumerate(specials):
        probe[1, place :: 97 + place].fill_(special)
    probe[2].fill_(specials[0])
    return probe


def _agree(found: Rows, expected: Rows) -> bool:
    exact = ("hash", "min", "max", "nan", "posinf", "neginf", "zeros", "masked", "reserved")
    if not all(np.array_equal(found[name], expected[name]) for name in exact):
        return False
    limit = 1e-4 * expected["norm"]
    sums = ("norm", "buckets", "bands")
    return all((limit >= np.abs(found[name] - expected[name]).T).all() for name in sums)


# Shared by every pass of the process.
KERNELS: dict[tuple[torch.device, torch.dtype], FusedKernel] = {}
