"""Copies tensors with their strides, so that a kernel treats a copy as it did the original."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.kernels.tensors import INTEGER_OF_SIZE
from layerdiff.rerun.errors import Unchecked

# Per call. A larger cache is read where it lies, and a rerun that writes to it is given up.
_STATE_BYTES = 64 << 20
_ALWAYS_COPIED_BYTES = 4096  # lengths and counters


def has_own_operators(tensor: Tensor) -> bool:
    dispatch: Any = type(tensor).__torch_dispatch__
    return dispatch is not torch._C._disabled_torch_dispatch_impl


def require_plain(tensor: Tensor) -> None:
    if has_own_operators(tensor):
        raise Unchecked(f"it uses a {type(tensor).__name__}")
    if tensor.is_meta:
        raise Unchecked("it uses meta tensors")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unchecked("it uses sparse, nested or quantized tensors")


def storage_span(tensor: Tensor) -> Tensor:
    """The stretch of memory from a tensor's first element to its last, as one row."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.as_strided((span,), (1,))


def copy_strided(tensor: Tensor) -> Tensor:
    """A copy with the same strides, since many kernel faults depend on them."""
    require_plain(tensor)
    tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor.clone()
    span = storage_span(tensor)
    if len(span) > 4 * tensor.numel() + (1 << 20):  # a thin slice of something huge
        return tensor.clone()
    return span.clone().as_strided(tensor.shape, tensor.stride())


def memory(tensor: Tensor) -> int:
    """An id of the tensor's storage, which its views share."""
    return int(tensor.untyped_storage()._cdata)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if first.is_floating_point():  # NaN must equal NaN
        first, second = bits(first), bits(second)
    return torch.equal(first, second)


def as_array(tensor: Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu().resolve_neg()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


class StateBudget:
    """Copies the tensors of caches and buffers until their total is too large."""

    def __init__(self) -> None:
        self._left = _STATE_BYTES
        self.shared: set[int] = set()  # ids of the tensors that were not copied

    def share(self, tensor: Tensor) -> Tensor:
        self.shared.add(id(tensor))
        return tensor

    def copy(self, tensor: Tensor) -> Tensor:
        size = tensor.numel() * tensor.element_size()
        if isinstance(tensor, torch.nn.Parameter) or size > max(self._left, _ALWAYS_COPIED_BYTES):
            return self.share(tensor)
        self._left -= size
        return copy_strided(tensor)
