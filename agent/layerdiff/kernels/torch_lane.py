"""The lane for any device: copy in the hook, then reduce many tensors of one width together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerdiff.kernels import torch_ops
from layerdiff.kernels.lane import Places
from layerdiff.kernels.streams import Download, on_stream
from layerdiff_core.rows import Rows

# Reducing takes up to 24 bytes an element, so this bounds the scratch memory near 50 MB.
PIECE_ELEMENTS = 1 << 21


class _Results:
    def __init__(self, reduce: Callable[[Tensor], Tensor]) -> None:
        self._reduce = reduce
        self.words: list[Tensor] = []
        self.places = Places()

    def reduce(self, matrix: Tensor) -> None:
        pieces = matrix.split(max(1, PIECE_ELEMENTS // matrix.shape[1]))
        self.words += [self._reduce(piece.contiguous()).view(-1) for piece in pieces]


class TorchLane:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._rows = _Results(torch_ops.summarize)
        self._top = _Results(torch_ops.summarize_logits)
        self._copies: dict[tuple[torch.dtype, int], tuple[list[Tensor], Places]] = {}
        self._copied_elements = 0
        self._download: Download | None = None

    def add(self, matrix: Tensor, first: int) -> None:
        count, width = matrix.shape
        if count * width >= PIECE_ELEMENTS // 2:
            self._rows.reduce(matrix)
            self._rows.places.add(first, count)
            return
        copy = matrix.clone()
        copies, places = self._copies.setdefault((matrix.dtype, width), ([], Places()))
        copies.append(copy)
        places.add(first, count)
        self._copied_elements += count * width
        if self._copied_elements >= 2 * PIECE_ELEMENTS:
            self._reduce_copies()

    def add_logits(self, matrix: Tensor, first: int) -> None:
        self._top.reduce(matrix)
        self._top.places.add(first, len(matrix))

    def seal(self) -> None:
        with on_stream(self._stream):
            self._reduce_copies()
            if words := self._rows.words + self._top.words:
                self._download = Download(torch.cat(words), self._stream)
        self._rows.words, self._top.words = [], []

    def collect(self, rows: Rows, top: Rows) -> None:
        if self._download:
            words = self._download.result()
            used = self._rows.places.fill(rows, words)
            self._top.places.fill(top, words[used:])

    def _reduce_copies(self) -> None:
        for key, (copies, places) in list(self._copies.items()):
            self._rows.reduce(torch.cat(copies))
            self._rows.places.extend(places)
            del self._copies[key]
        self._copied_elements = 0
