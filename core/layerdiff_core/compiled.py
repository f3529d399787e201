"""Loads C libraries that are missing where the package was installed without a compiler."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


def c_function(library: Path, name: str) -> Callable[..., int] | None:
    """A function of contiguous arrays and 64-bit integers. It runs without the interpreter lock."""
    try:
        function = getattr(ctypes.CDLL(str(library)), name)
    except OSError:
        return None
    function.restype = ctypes.c_int64
    return lambda *arguments: int(function(*map(_for_c, arguments)))


def _for_c(argument: NDArray[Any] | int) -> object:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if not argument.flags.c_contiguous:
        raise ValueError("C needs a contiguous array.")
    return argument.ctypes
