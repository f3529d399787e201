"""Work that is ordered on an accelerator's stream, and its one copy back to the host."""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff_core.interrupts import ignoring

_CAPTURE_MODE_RELAXED = 2


def current_stream(device: torch.device) -> Any:
    """The stream that this thread's operators run on, or None on a device without streams."""
    if device.type == "cpu":
        return None
    current = getattr(getattr(torch, device.type, None), "current_stream", None)
    return current(device) if current else None


def stream_key(device: torch.device) -> Any:
    """Tells streams apart, at a fraction of the cost of `current_stream`."""
    if device.type == "cuda":
        return torch._C._cuda_getCurrentRawStream(device.index)
    return current_stream(device)


def on_stream(stream: Any) -> AbstractContextManager[Any]:
    if stream is None:
        return nullcontext()
    context: AbstractContextManager[Any] = getattr(torch, stream.device.type).stream(stream)
    return context


class Download:
    """Starts copying a tensor to the host. Only `result` waits."""

    def __init__(self, words: Tensor, stream: Any) -> None:
        self._done = None
        if stream is None:
            self._words = words  # nothing says when a copy has ended, so `result` makes it
            return
        self._words = words.to("cpu", non_blocking=True)
        self._is_cuda = words.is_cuda
        # A blocking event sleeps where the default one would spin on a core.
        self._done = torch.cuda.Event(blocking=True) if words.is_cuda else None
        self._done = stream.record_event(self._done)

    def result(self) -> NDArray[np.int32]:
        if self._done is not None:
            if self._is_cuda:
                stay_out_of_graph_capture()
            self._done.synchronize()
        return self._words.cpu().numpy()


def stay_out_of_graph_capture() -> None:
    """By default, waiting on any thread aborts a CUDA graph that another thread is capturing."""
    if driver := _cuda_driver():
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


@cache
def _cuda_driver() -> ctypes.CDLL | None:
    with ignoring(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None
