"""Which kernel summarizes the tensors of a device."""

import os
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from layerdiff.kernels import native
from layerdiff.kernels.host_results import HostResults, Reservations
from layerdiff.kernels.summarizer import Summarizer
from layerdiff.kernels.torch_summarizer import TorchSummarizer
from layerdiff.kernels.triton_summarizer import TritonSummarizer
from layerdiff_core import settings
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once

if TYPE_CHECKING:
    from layerdiff.kernels._native import Results

_CHOICES = ("auto", "native", "triton", "torch")


def available_kernels() -> list[str]:
    """The kernels that are installed here, such as "native (avx512)", "triton" and "torch"."""
    found = [f"native ({native.extension.instruction_sets()[0]})"] if native.is_ready() else []
    return [*found, *["triton"] * _has_triton(), "torch"]


def uses_native() -> bool:
    return _is_allowed("native") and native.is_ready()


def new_results() -> "Results | Reservations":
    """The tables of one batch, which also take the tensors that are on the CPU."""
    if uses_native():
        return native.extension.Results()
    return Reservations() if _is_interpreted() else HostResults()


def new_summarizer(device: torch.device, stream: Any) -> Summarizer:
    """For the tensors that those tables do not take."""
    return TritonSummarizer(device, stream) if uses_triton(device) else TorchSummarizer(stream)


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
