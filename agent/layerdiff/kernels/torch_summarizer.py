"""For any device: copy in the hook, then reduce many tensors of one width together."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.kernels import torch_ops
from layerdiff.kernels.streams import Download, on_stream
from layerdiff.kernels.tensors import is_simple, isolated
from layerdiff_core.rows import ROW, Rows, column_keys

# Reducing takes up to 24 bytes an element, so this bounds the scratch memory near 50 MB.
_PIECE_ELEMENTS = 1 << 21
# A tensor with this many elements is reduced at once, and not copied.
_LARGE_ON_CPU, _LARGE_ON_DEVICE = 1 << 16, 1 << 19
_TAIL = 64  # the last values of a tensor, by which a repeat is looked up


@dataclass
class Section:
    """Results on the device, as flat int32 tensors, or the copies that they will be made from."""

    parts: list[Tensor] = field(default_factory=list)
    # Where the results belong among those of the whole pass, as (first, count).
    places: list[tuple[int, int]] = field(default_factory=list)

    def fill(self, target: Rows, words: NDArray[np.int32]) -> NDArray[np.int32]:
        """Place the results at the start of `words`, and return the words after them."""
        size = target.itemsize // 4
        firsts, counts = np.array(self.places, np.int64).reshape(-1, 2).T
        indices = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        used = len(indices) * size
        target.view(np.int32).reshape(-1, size)[indices] = words[:used].reshape(-1, size)
        return words[used:]


class TorchSummarizer:
    """Takes the tensors that one pass makes on one stream of one device.

    They are plain, contiguous and not empty. `first` is where their results belong. The `add`
    methods are called among the host's torch modes; `seal` and `collect` are called `isolated`.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._rows, self._top = Section(), Section()
        self._row_sections = [self._rows]
        self._copies: dict[tuple[torch.dtype, int, int, int], Section] = defaultdict(Section)
        self._copied_elements = 0
        self._by_tail: dict[tuple[object, ...], tuple[int, list[Tensor]]] = {}  # first, results
        self._download: Download | None = None

    @isolated
    def add(self, tensor: Tensor, width: int, start: int, stop: int, first: int) -> None:
        elements = tensor.numel()
        if elements >= (_LARGE_ON_CPU if tensor.is_cpu else _LARGE_ON_DEVICE):
            parts = self._reduce(torch_ops.summarize, tensor.view(-1, width)[:, start:stop])
            self._rows.parts += parts
            self._rows.places.append((first, elements // width))
            if tensor.is_cpu and stop - start == width and torch_ops.is_narrow_float(tensor.dtype):
                self._by_tail[_tail_of(tensor, width)] = first, parts
            return
        copy = tensor.view(-1).clone()
        copies = self._copies[tensor.dtype, width, start, stop]
        copies.parts.append(copy)
        copies.places.append((first, elements // width))
        self._copied_elements += elements
        if self._copied_elements >= 2 * _PIECE_ELEMENTS:
            self._reduce_copies()

    @isolated
    def add_picked(self, tensor: Tensor, width: int, picks: Tensor, first: int) -> None:
        rows = tensor.view(-1, width).index_select(0, picks)
        TorchSummarizer.add(self, rows, width, 0, width, first)

    @isolated
    def add_logits(self, tensor: Tensor, width: int, first: int) -> None:
        self._top.parts += self._reduce(torch_ops.summarize_logits, tensor.view(-1, width))
        self._top.places.append((first, tensor.numel() // width))

    def find_repeat(self, tensor: Tensor, width: int) -> int:
        """The first row of an equal, large CPU tensor, or -1. Hashing costs less than reducing."""
        if not (is_simple(tensor) and tensor.is_cpu and tensor.numel() >= _LARGE_ON_CPU):
            return -1
        earlier = self._by_tail.get(_tail_of(tensor, width))
        return earlier[0] if earlier and _has_hashes(tensor, width, earlier[1]) else -1

    def seal(self) -> None:
        self._by_tail.clear()
        sections = [*self._row_sections, self._top]
        with on_stream(self._stream):
            self._reduce_copies()
            if parts := [part for section in sections for part in section.parts]:
                self._download = Download(torch.cat(parts), self._stream)
        for section in sections:
            section.parts = []

    def collect(self, rows: Rows, top: Rows) -> None:
        if self._download:
            words = self._download.result()
            for section in self._row_sections:
                words = section.fill(rows, words)
            self._top.fill(top, words)

    def _reduce(self, reduce: Callable[[Tensor], Tensor], matrix: Tensor) -> list[Tensor]:
        return [reduce(piece.contiguous()).view(-1) for piece in _pieces(matrix)]

    def _reduce_copies(self) -> None:
        for key, copies in list(self._copies.items()):
            _, width, start, stop = key
            matrix = torch.cat(copies.parts).view(-1, width)[:, start:stop]
            self._rows.parts += self._reduce(torch_ops.summarize, matrix)
            self._rows.places += copies.places
            del self._copies[key]
        self._copied_elements = 0


def _pieces(matrix: Tensor) -> tuple[Tensor, ...]:
    return tuple(matrix.split(max(1, _PIECE_ELEMENTS // matrix.shape[1])))


@isolated
def _tail_of(tensor: Tensor, width: int) -> tuple[object, ...]:
    return tensor.dtype, tensor.numel(), width, *tensor.view(-1)[-_TAIL:].float().tolist()


@isolated
def _has_hashes(tensor: Tensor, width: int, parts: list[Tensor]) -> bool:
    keys = column_keys(width).astype(np.int64)
    for piece, results in zip(_pieces(tensor.view(-1, width)), parts, strict=True):
        # Copy first. After `numpy()`, the host could no longer resize its own tensor.
        words = piece.to(torch.float32, copy=True).numpy().view(np.int32)
        hashes = np.einsum("ij,j->i", words, keys).view(np.uint64)
        if (hashes != results.numpy().view(ROW)["hash"]).any():
            return False
    return True
