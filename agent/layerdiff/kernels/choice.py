"""Which kernel summarizes the tensors of a device."""

import os
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from layerdiff.kernels.cpu import native
from layerdiff.kernels.gpu.triton_summarizer import TritonSummarizer
from layerdiff.kernels.gpu.triton_trial import compile_kernels
from layerdiff.kernels.streams import current_stream
from layerdiff.kernels.torch_summarizer import TorchSummarizer
from layerdiff_core.config import settings
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once
from layerdiff_core.rows import ROW, TOP, Rows

if TYPE_CHECKING:
    from layerdiff.kernels.cpu._native import Results

_CHOICES = ("auto", "native", "triton", "torch")


class Reservations:
    """Stands in for the native kernel's tables. It reads no tensor, and only hands out places."""

    def __init__(self) -> None:
        self._rows = self._top = 0

    def add(self, tensor: torch.Tensor, width: int, start: int, stop: int) -> int:
        return -1

    def add_logits(self, tensor: torch.Tensor, width: int) -> int:
        return -1

    def reserve_rows(self, count: int) -> int:
        self._rows += count
        return self._rows - count

    def reserve_top(self, count: int) -> int:
        self._top += count
        return self._top - count

    def take(self) -> tuple[Rows, Rows]:
        return np.zeros(self._rows, ROW), np.zeros(self._top, TOP)


def available_kernels() -> list[str]:
    """The kernels that are installed here, such as "native (avx512)", "triton" and "torch"."""
    found = [f"native ({native.extension.instruction_sets()[0]})"] if native.is_ready() else []
    return [*found, *["triton"] * _has_triton(), "torch"]


def uses_native() -> bool:
    return _is_allowed("native") and native.is_ready()


def new_results() -> "Results | Reservations":
    """The tables of one batch. The native ones also summarize the tensors that are on the CPU."""
    return native.extension.Results() if uses_native() else Reservations()


def new_summarizer(device: torch.device, stream: Any) -> TorchSummarizer:
    """The summarizer for the tensors that the native kernel does not take."""
    return TritonSummarizer(device, stream) if uses_triton(device) else TorchSummarizer(stream)


def compile_ahead(device: torch.device) -> None:
    """Compile the GPU kernels now. An engine may refuse one that compiles after its warm-up."""
    if uses_triton(device):
        compile_kernels(device, current_stream(device))


def uses_triton(device: torch.device) -> bool:
    return (device.type == "cuda" or _is_interpreted()) and _is_allowed("triton") and _has_triton()


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and _chosen() == "triton"


def _is_allowed(kernel: str) -> bool:
    return _chosen() in ("auto", kernel)


def _chosen() -> str:
    return _parsed(os.environ.get("LAYERDIFF_KERNEL"))


@lru_cache(maxsize=1)  # it is asked several times in each pass
def _parsed(variable: str | None) -> str:
    chosen = (settings.text("KERNEL") or "auto").lower()
    if chosen in _CHOICES:
        return chosen
    warn_once("KERNEL", f"LAYERDIFF_KERNEL: {chosen!r} is ignored. Use {', '.join(_CHOICES)}.")
    return "auto"


@cache
def _has_triton() -> bool:
    try:
        return find_spec("triton") is not None
    except ValueError as error:  # an engine has put a placeholder in sys.modules
        pass_on_interrupt(error)
        return False
