"""Notices weights and buffers that change during a run, as after sleep or a weight update.

It reads only the first bytes of each, and torch's count of writes where that is kept.
"""

import ctypes
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from layerdiff.capture.model.module_info import storable, uncompiled_path
from layerdiff.kernels.streams import Download, current_stream
from layerdiff.kernels.tensors import isolated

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
        """Call it before a pass, when the weights are in place. The result may wait."""
        start = time.monotonic()
        if self._looks >= _FREE_LOOKS and start < self._next:
            return None
        stamps: dict[str, _Stamp] = {}
        elsewhere: dict[str, Download] = {}
        for path, tensor in (*root.named_parameters(), *root.named_buffers()):
            if _is_readable(tensor):
                size, writes = (
                    min(tensor.nbytes, _BYTES),
                    0 if tensor.is_inference() else tensor._version,
                )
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


def _is_readable(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
    if (
        not plain
        or tensor.is_nested
        or tensor.is_quantized
        or not (tensor.is_cpu or tensor.is_cuda)
    ):
        return False
    return tensor.is_contiguous() and 0 < tensor.nbytes <= tensor.untyped_storage().nbytes()
