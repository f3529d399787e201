"""What stands in for the native kernel's `Results` where that is missing or turned off."""

import ctypes
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from layerdiff.kernels import host_ops
from layerdiff.kernels.summarizer import Places
from layerdiff.kernels.tensors import contiguous_pieces, is_simple, isolated, plain
from layerdiff.kernels.torch_ops import is_narrow_float
from layerdiff_core.rows import ROW, TOP, Rows

_LARGE = 1 << 16  # elements; smaller tensors are copied, and reduced together
_PIECE = 1 << 20  # elements reduced at once, which bounds the scratch memory

_copy_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_view_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200  # nothing writes to it, but torch warns of a read-only buffer


class Reservations:
    """Reads nothing, and only hands out places for summarizers to fill."""

    def __init__(self) -> None:
        self._rows = self._top = 0

    def add(self, tensor: Tensor, width: int, start: int, stop: int) -> int:
        return -1

    def add_logits(self, tensor: Tensor, width: int) -> int:
        return -1

    def reserve_rows(self, count: int) -> int:
        self._rows += count
        return self._rows - count

    def reserve_top(self, count: int) -> int:
        self._top += count
        return self._top - count

    def take(self) -> tuple[Rows, Rows]:
        return np.zeros(self._rows, ROW), np.zeros(self._top, TOP)


class HostResults(Reservations):
    """Summarizes CPU tensors with torch operators."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[tuple[torch.dtype, int, int, int], tuple[list[bytes], Places]]
        self._copies = defaultdict(lambda: ([], Places()))
        self._copied = 0
        self._row_parts: list[tuple[Places, Tensor]] = []
        self._top_parts: list[tuple[Places, Tensor]] = []
        self._by_last_row: dict[tuple[torch.dtype, int, bytes], tuple[int, Tensor]] = {}

    def add(self, tensor: Tensor, width: int, start: int, stop: int) -> int:
        if not (is_simple(tensor) and tensor.is_cpu):
            return self._add_strided(tensor, width, start, stop)
        first, elements = self._rows, tensor.numel()
        if not 0 <= start < stop <= width or elements % width:
            return -1
        count = elements // width
        if elements < _LARGE:
            copies, places = self._copies[tensor.dtype, width, start, stop]
            copies.append(_copy_bytes(tensor.data_ptr(), tensor.nbytes))  # cheaper than a clone
            places.append((first, count))
            self._copied += elements
        else:
            words = _summarize(tensor, width, start, stop)
            self._row_parts.append((Places([(first, count)]), words))
            if stop - start == width:
                self._by_last_row[_last_row(tensor, width)] = first, words
        self._rows = first + count
        if self._copied > _PIECE:
            self.reduce_copies()
        return first

    @isolated
    def add_logits(self, tensor: Tensor, width: int) -> int:
        if not (is_simple(tensor) and tensor.is_cpu) or width <= 0 or tensor.numel() % width:
            return -1
        words = _reduce(host_ops.summarize_logits, _alias(tensor, width))
        first = self.reserve_top(len(words))
        self._top_parts.append((Places([(first, len(words))]), words))
        return first

    def find_repeat(self, tensor: Tensor, width: int) -> int:
        """The first row of a large tensor that was added before and equals this one, or -1."""
        if not (self._by_last_row and is_simple(tensor) and is_narrow_float(tensor.dtype)):
            return -1
        earlier = tensor.is_cpu and self._by_last_row.get(_last_row(tensor, width))
        return earlier[0] if earlier and _has_hashes(tensor, width, earlier[1]) else -1

    @isolated
    def reduce_copies(self) -> None:
        for key, (copies, places) in list(self._copies.items()):
            dtype, width, start, stop = key
            matrix = torch.frombuffer(bytearray().join(copies), dtype=dtype).view(-1, width)
            self._row_parts.append((places, _reduce(host_ops.summarize, matrix[:, start:stop])))
            del self._copies[key]
        self._copied = 0

    @isolated
    def take(self) -> tuple[Rows, Rows]:
        rows, top = super().take()
        self._by_last_row.clear()
        for table, parts in ((rows, self._row_parts), (top, self._top_parts)):
            while parts:
                places, words = parts.pop()
                places.fill(table, words.numpy().reshape(-1))
        return rows, top

    @isolated
    def _add_strided(self, tensor: Tensor, width: int, start: int, stop: int) -> int:
        if type(tensor) is not Tensor or not tensor.is_cpu or not 0 <= start < stop <= width:
            return -1
        first = self._rows
        if (values := plain(tensor)).numel() % width:
            return -1
        for piece in contiguous_pieces(values, width):
            self.add(piece if is_simple(piece) else piece.clone(), width, start, stop)
        return first


def _alias(tensor: Tensor, width: int) -> Tensor:
    """The same memory in a storage of ours, since `numpy()` bars a storage from being resized."""
    memory = _view_bytes(tensor.data_ptr(), tensor.nbytes, _WRITABLE)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(-1, width)


@isolated
def _has_hashes(tensor: Tensor, width: int, words: Tensor) -> bool:
    if len(words) * width != tensor.numel():
        return False
    hashes = np.concatenate([host_ops.hashes(p) for p in _pieces(_alias(tensor, width))])
    return bool((hashes == words.numpy().view(ROW)["hash"].T).all())


def _last_row(tensor: Tensor, width: int) -> tuple[torch.dtype, int, bytes]:
    """A key that equal tensors share: their dtype, width and last few values."""
    size = min(256, tensor.nbytes)
    return tensor.dtype, width, _copy_bytes(tensor.data_ptr() + tensor.nbytes - size, size)


@isolated
def _summarize(tensor: Tensor, width: int, start: int, stop: int) -> Tensor:
    return _reduce(host_ops.summarize, _alias(tensor, width)[:, start:stop])


def _pieces(matrix: Tensor) -> list[Tensor]:
    return list(matrix.split(max(1, _PIECE // matrix.shape[1])))


def _reduce(reduce: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    parts = [reduce(piece.contiguous()) for piece in _pieces(matrix)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
