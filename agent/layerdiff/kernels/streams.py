"""Work that is ordered on an accelerator's stream, and its one copy back to the host."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.kernels.graphs import cuda_driver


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
        self._gpu = words.device if words.is_cuda else None
        # A blocking event sleeps where the default one would spin on a core.
        self._done = torch.cuda.Event(blocking=True) if words.is_cuda else None
        self._done = stream.record_event(self._done)

    def result(self) -> NDArray[np.int32]:
        if self._done is not None:
            if self._gpu is not None:
                work_beside(self._gpu)
            self._done.synchronize()
        return self._words.cpu().numpy()


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copy to a device without waiting for it."""
    return pinned(values, device).to(device, non_blocking=True)


def pinned(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def work_beside(gpu: torch.device) -> None:
    """Call it on a thread of the agent's, before that thread touches a GPU."""
    if threading.current_thread().name.startswith("layerdiff"):
        torch.cuda.set_device(gpu)  # or the thread makes a context on the first GPU
        cuda_driver.relax_capture_mode()
