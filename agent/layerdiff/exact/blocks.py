"""Torch tensors and arrays, read as float64 blocks of rows."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.errors import LayerdiffError

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

BLOCK_COLUMNS = 1 << 16
BLOCK_ELEMENTS = 1 << 18


class ShapeError(LayerdiffError, ValueError):
    """Tensors whose shapes do not allow a comparison."""


class Operand:
    """One side of a comparison. A row is its last dimension; a complex number is two columns."""

    def __init__(self, value: Any, role: str) -> None:
        torch = sys.modules.get("torch")
        self._is_tensor = torch is not None and isinstance(value, torch.Tensor)
        data: Any = _dense(value, role) if self._is_tensor else _numeric(value, role)
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.dtype = str(data.dtype).removeprefix("torch.")
        self.finfo: Any = None  # stays None for integers
        if torch is not None and self._is_tensor:
            if data.is_complex():
                data = torch.view_as_real(torch.atleast_1d(data.resolve_conj())).flatten(-2)
            if data.is_floating_point():
                self.finfo = torch.finfo(data.dtype)
        elif data.dtype.kind in "fc":
            self.finfo = np.finfo(data.dtype)
            if data.dtype.kind == "c":
                data = np.ascontiguousarray(data).view(self.finfo.dtype)
        self.data = data if data.ndim else data.reshape(1)
        self.width: int = self.data.shape[-1]
        self.size = math.prod(self.data.shape)

    def row_groups(self) -> Iterator[Any]:
        """Consecutive [rows, width] pieces, each one block or one row."""
        if self.size:
            yield from _split(self.data)

    def column_blocks(self, group: Any) -> Iterator[Floats]:
        for start in range(0, self.width, BLOCK_COLUMNS):
            yield self._floats(group[:, start : start + BLOCK_COLUMNS])

    def blocks(self) -> Iterator[Floats]:
        """Every element once, in logical order."""
        for group in self.row_groups():
            for block in self.column_blocks(group):
                yield block.ravel()

    def take(self, flat_indices: NDArray[np.int64]) -> Floats:
        return self._floats(self.data[np.unravel_index(flat_indices, self.data.shape)])

    def _floats(self, block: Any) -> Floats:
        if self._is_tensor:
            block = block.cpu().double().resolve_neg().numpy()
        return np.asarray(block, np.float64)


def require_same_shape(reference: Operand, candidate: Operand) -> None:
    if reference.shape != candidate.shape:
        raise ShapeError(
            f"The reference has shape {reference.shape} and the candidate {candidate.shape}. "
            "Reshape or slice them to the same shape; nothing is broadcast."
        )
    if reference.width != candidate.width:
        raise ShapeError(
            f"The reference is {reference.dtype} and the candidate {candidate.dtype}. "
            "Make both complex or both real."
        )


def check_tolerances(**tolerances: float) -> None:
    for name, value in tolerances.items():
        if not value >= 0:
            raise ValueError(f"{name} is {value}. Give a number that is 0 or more.")


def outside_tolerance(reference: Floats, candidate: Floats, rtol: float, atol: float) -> Flags:
    """Equal infinities are inside. NaN is outside."""
    with np.errstate(invalid="ignore", over="ignore"):
        inside = np.abs(candidate - reference) <= atol + rtol * np.abs(reference)
    return np.asarray(~((inside & np.isfinite(reference)) | (reference == candidate)))


def _split(data: Any) -> Iterator[Any]:
    # Slicing before reshaping keeps a strided tensor from being copied whole.
    width, count = data.shape[-1], math.prod(data.shape[:-1])
    most = 1 if width > BLOCK_COLUMNS else BLOCK_ELEMENTS // max(width, 64)
    if count <= most:
        yield data.reshape(count, width)
        return
    step = most // (count // len(data))
    for start in range(0, len(data), step or 1):
        yield from _split(data[start : start + step] if step else data[start])


def _dense(tensor: Any, role: str) -> Any:
    if tensor.is_meta:
        raise ValueError(f"The {role} is a meta tensor, which has no values. Give a real one.")
    tensor = tensor.detach()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _numeric(value: Any, role: str) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"The {role} is a {type(value).__name__} that does not hold numbers. "
            "Give a torch tensor, a NumPy array or a list of numbers."
        )
    return array
