"""Notices weights and buffers that change during a run, as after sleep or a weight update.

It reads only the first bytes of each, and torch's count of writes where that is kept.
"""

import ctypes
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from layerdiff.capture.model.module_info import uncompiled_path
from layerdiff.kernels.streams import Download, current_stream
from layerdiff.kernels.tensors import isolated
from layerdiff_core.format.limits import storable

_BYTES = 64
_TIME_SHARE = 0.001
_FREE_LOOKS = 4  # a short run is looked at before each prompt, whatever that costs
_Stamp = tuple[int, bytes]


class WeightWatch:
    def __init__(self) -> None:
        self._looks, self._next = 0, 0.0
        self._stamps: dict[str, _Stamp] = {}  # these two belong to the background thread
        self._reported: set[str] = set()

    @isolated
    def look(self, root: Module) -> Callable[[], list[str]] | None:
        """Call it before a pass. The result lists what changed, and may wait for the device."""
        start = time.monotonic()
        if self._looks >= _FREE_LOOKS and start < self._next:
            return None
        stamps: dict[str, _Stamp] = {}
        elsewhere: dict[str, Download] = {}
        for path, held in (*root.named_parameters(), *root.named_buffers()):
            if (tensor := _in_memory_order(held)) is not None:
                size = min(tensor.nbytes, _BYTES)
                writes = 0 if held.is_inference() else held._version
                stamps[path] = (
                    writes,
                    ctypes.string_at(tensor.data_ptr(), size) if tensor.is_cpu else b"",
                )
                if not tensor.is_cpu:
                    head = tensor.detach().view(-1).view(torch.uint8)[:size]
                    elsewhere[path] = Download(head, current_stream(tensor.device))
        self._looks, self._next = self._looks + 1, start + (time.monotonic() - start) / _TIME_SHARE

        def changed() -> list[str]:
            for path, download in elsewhere.items():
                stamps[path] = stamps[path][0], np.asarray(download.result()).tobytes()
            found = [
                path
                for path, stamp in stamps.items()
                if self._stamps.setdefault(path, stamp) != stamp
            ]
            new = [path for path in found if path not in self._reported]
            self._reported.update(new)
            return [storable(uncompiled_path(path)) for path in new]

        return changed


def _in_memory_order(tensor: Tensor) -> Tensor | None:
    """A contiguous view of the weight, or None if its bytes cannot be read.

    Engines use subclasses of `Parameter`, and store quantized matrices transposed.
    """
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if has_own_dispatch or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if tensor.is_quantized or not (tensor.is_cpu or tensor.is_cuda):
        return None
    if not 0 < tensor.nbytes <= tensor.untyped_storage().nbytes():
        return None
    if tensor.ndim == 2 and not tensor.is_contiguous():
        tensor = tensor.detach().t()
    return tensor if tensor.is_contiguous() else None
