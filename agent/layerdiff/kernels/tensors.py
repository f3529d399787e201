"""Gets from whatever a model passes around to a plain matrix, unseen by the host's torch modes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class UnreadableTensor(TypeError):
    """The tensor has no values that can be read as rows."""


@contextmanager
def isolated() -> Iterator[None]:
    """Run torch operators without autograd, autocast, a default device or any dispatch mode."""
    guards = torch._C
    with (
        torch.inference_mode(),
        guards.DisableTorchFunction(),
        guards._DisableTorchDispatch(),
        guards._DisableAutocast(),
    ):
        yield


def plain(tensor: Tensor) -> Tensor:
    """The tensor's values as a real, dense tensor; a view where possible. Call when `isolated`."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor stands for this rank's part
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UnreadableTensor(f"A {type(tensor).__name__} keeps its values to itself.")
    if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
        raise UnreadableTensor("Meta, nested and sparse tensors have no rows to summarize.")
    if tensor.numel() and not _has_memory(tensor):
        raise UnreadableTensor("The tensor has no memory of its own, or it was freed.")
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype not in READABLE_DTYPES:
        tensor = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])  # packed, such as float4
    return tensor.resolve_neg()


def as_matrix(tensor: Tensor, width: int) -> Tensor:
    """View a tensor as [rows, width] in logical order. A complex number is two columns."""
    values = plain(tensor)
    count = values.numel()
    if count and (width <= 0 or count % width):
        raise ValueError(f"{count} values do not make whole rows of width {width}.")
    return values.reshape(count // width if count else 0, max(width, 0))


def _has_memory(tensor: Tensor) -> bool:
    """Sharded training frees a storage under its views, and reading those would crash."""
    try:
        storage = tensor.untyped_storage()
        return storage.nbytes() > 0 and storage.data_ptr() != 0
    except RuntimeError:  # inside vmap or functionalize; lazy devices have no address either
        return tensor.device.type in ("xla", "lazy")


_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_READABLE_NAMES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float8_e8m0fnu bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
)
READABLE_DTYPES = frozenset(getattr(torch, n) for n in _READABLE_NAMES.split() if hasattr(torch, n))
