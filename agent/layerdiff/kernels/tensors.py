"""Gets from whatever a model passes around to a plain matrix, unseen by the host's torch modes."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from layerdiff_core.interrupts import pass_on_interrupt

_PIECE_ELEMENTS = 1 << 22

_Given = ParamSpec("_Given")
_Result = TypeVar("_Result")


class UnreadableTensor(TypeError):
    """The tensor has no values that can be read as rows."""


def isolated(function: Callable[_Given, _Result]) -> Callable[_Given, _Result]:
    """Its torch operators run without autograd, autocast, a default device or any dispatch mode.

    A context manager written in Python could be interrupted with these guards still on.
    """
    guards: Any = torch._C

    @wraps(function)
    def call(*args: _Given.args, **kwargs: _Given.kwargs) -> _Result:
        with (
            guards._InferenceMode(True),
            guards.DisableTorchFunction(),
            guards._DisableTorchDispatch(),
            guards._DisableAutocast(),
        ):
            return function(*args, **kwargs)

    return call


def plain(tensor: Tensor) -> Tensor:
    """The tensor's values as a real, dense tensor; a view where possible. Call when `isolated`."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor stands for this rank's part
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UnreadableTensor(f"A {type(tensor).__name__} keeps its values to itself.")
    if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
        raise UnreadableTensor("Meta, nested and sparse tensors have no rows to summarize.")
    if tensor.numel() and not _has_memory(tensor):
        raise UnreadableTensor("The tensor has no memory of its own, or it was freed.")
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype not in DTYPE_CODES:
        tensor = tensor.view(INTEGER_OF_SIZE[tensor.element_size()])  # packed, such as float4
    return tensor.resolve_neg()


def as_matrix(tensor: Tensor, width: int) -> Tensor:
    """The values as [rows, width], as a `Batch` reads them. Call when `isolated`."""
    values = plain(tensor)
    return values.reshape(values.numel() // width if width else 0, width)


@isolated
def picked_rows(tensor: Tensor, width: int, picks: Tensor) -> Tensor:
    return as_matrix(tensor, width).index_select(0, picks)


def is_simple(tensor: Tensor) -> bool:
    """Whether a summarizer can take the tensor as it is. This runs no operator."""
    try:
        return (
            type(tensor) is Tensor
            and tensor.dtype in DTYPE_CODES
            and tensor.is_contiguous()
            and not (tensor.is_nested or tensor.is_neg())
            # An empty, meta or freed tensor has its offset for an address. Real ones lie higher.
            and ((address := tensor.data_ptr()) > 1 << 40 or address > 8 * tensor.storage_offset())
        )
    except RuntimeError as error:
        pass_on_interrupt(error)
        return False


def contiguous_pieces(tensor: Tensor, width: int) -> Iterator[Tensor]:
    """Runs of whole rows in logical order, so that a vast expanded view is never copied at once."""
    if not tensor.numel():
        return
    slice_size = tensor.numel() // len(tensor) if tensor.dim() else 1
    if tensor.is_contiguous() or tensor.numel() <= _PIECE_ELEMENTS or slice_size % width:
        yield tensor.contiguous()
    elif slice_size <= _PIECE_ELEMENTS:
        yield from (part.contiguous() for part in tensor.split(_PIECE_ELEMENTS // slice_size))
    else:
        for part in tensor.unbind():
            yield from contiguous_pieces(part, width)


def _has_memory(tensor: Tensor) -> bool:
    """Sharded training frees a storage under its views, and reading those would crash."""
    try:
        storage = tensor.untyped_storage()
        return storage.nbytes() > 0 and storage.data_ptr() != 0
    except RuntimeError as error:
        # This raises inside vmap or functionalize, and on lazy devices, which have no address.
        pass_on_interrupt(error)
        return tensor.device.type in ("xla", "lazy")


INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# In the order of `Dtype` in csrc/kernel.h. Older releases of torch lack some.
_DTYPE_NAMES = (
    "float32 bfloat16 float16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float8_e8m0fnu bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float64"
)
DTYPE_CODES: dict[torch.dtype, int] = {
    getattr(torch, name): code
    for code, name in enumerate(_DTYPE_NAMES.split())
    if hasattr(torch, name)
}
