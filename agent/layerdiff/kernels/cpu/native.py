"""Loads the CPU kernel, which is missing where the package was installed without a compiler."""

import ctypes
import os
from functools import cache
from typing import TYPE_CHECKING

import torch

from layerdiff.kernels.tensors import DTYPE_CODES
from layerdiff_core.interrupts import ignoring

if TYPE_CHECKING:
    from layerdiff.kernels.cpu import _native as extension
else:
    try:
        from layerdiff.kernels.cpu import _native as extension
    except ImportError:
        extension = None

__all__ = ["configure", "extension", "is_ready"]


@cache
def is_ready() -> bool:
    if extension is None:
        return False
    configure()
    # OpenMP hangs in a child whose parent has used it.
    os.register_at_fork(after_in_child=lambda: configure(threads=False))
    return True


def configure(*, dlpack: bool = True, threads: bool = True) -> None:
    exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None) if dlpack else None
    parallel_for = _parallel_for_address() if threads else 0
    extension.configure(torch.Tensor, torch.nn.Parameter, DTYPE_CODES, exchange_api, parallel_for)


def _parallel_for_address() -> int:
    """The entry to torch's thread pool in its stable C interface, or 0 before torch 2.10."""
    with ignoring(OSError, AttributeError):
        function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0
