"""The torch lane on the CPU, for where the native kernel is missing."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from layerdiff.kernels import host_ops
from layerdiff.kernels.torch_lane import TorchLane


class HostLane(TorchLane):
    piece_elements = 1 << 18  # so that a piece stays in the cache from one operator to the next
    most_copied_elements = 1 << 20
    summarize = staticmethod(host_ops.summarize)
    summarize_logits = staticmethod(host_ops.summarize_logits)

    def _copy(self, tensor: Tensor) -> Any:
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)  # far cheaper than a clone

    def _join(self, copies: list[Any], dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(bytearray().join(copies), dtype=dtype)
