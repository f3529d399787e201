"""For any device: copy in the hook, then reduce many tensors of one width together."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from layerdiff.kernels import torch_ops
from layerdiff.kernels.streams import Download, on_stream
from layerdiff.kernels.summarizer import Places
from layerdiff.kernels.tensors import isolated
from layerdiff_core.rows import Rows

# Reducing takes up to 24 bytes an element, so this bounds the scratch memory near 50 MB.
_PIECE_ELEMENTS = 1 << 21


@dataclass
class Section:
    """Results on the device, as flat int32 tensors, or the copies that they will be made from."""

    parts: list[Tensor] = field(default_factory=list)
    places: Places = field(default_factory=Places)


class TorchSummarizer:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._rows, self._top = Section(), Section()
        self._row_sections = [self._rows]
        self._copies: dict[tuple[torch.dtype, int, int, int], Section] = defaultdict(Section)
        self._copied_elements = 0
        self._download: Download | None = None

    @isolated
    def add(self, tensor: Tensor, width: int, start: int, stop: int, first: int) -> None:
        elements = tensor.numel()
        if 4 * elements >= _PIECE_ELEMENTS:
            self._rows.parts += self._reduce(
                torch_ops.summarize, tensor.view(-1, width)[:, start:stop]
            )
            self._rows.places.append((first, elements // width))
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

    def seal(self) -> None:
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
                words = section.places.fill(rows, words)
            self._top.places.fill(top, words)

    def _reduce(self, reduce: Callable[[Tensor], Tensor], matrix: Tensor) -> list[Tensor]:
        pieces = matrix.split(max(1, _PIECE_ELEMENTS // matrix.shape[1]))
        return [reduce(piece.contiguous()).view(-1) for piece in pieces]

    def _reduce_copies(self) -> None:
        for key, copies in list(self._copies.items()):
            _, width, start, stop = key
            matrix = torch.cat(copies.parts).view(-1, width)[:, start:stop]
            self._rows.parts += self._reduce(torch_ops.summarize, matrix)
            self._rows.places += copies.places
            del self._copies[key]
        self._copied_elements = 0
