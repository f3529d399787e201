"""The device memory to which a graph's probes copy rows, and from which those are summarized."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.kernels.batch import Batch
from layerdiff.kernels.choice import uses_triton
from layerdiff.kernels.copies import COPIES_PER_PROBE, COPY, TABLE_LINES
from layerdiff.kernels.streams import Download, current_stream, pinned
from layerdiff.kernels.tensors import isolated
from layerdiff.kernels.torch_ops import ROW_WORDS
from layerdiff.kernels.triton_trial import FusedKernel, kernel_for
from layerdiff_core.rows import ROW, Rows

STAGE_BYTES = 160 << 20
RESULT_ROWS = 1 << 16
ALIGNMENT = 16
# One summary for each row of a staged tensor, or of some of its columns.
SPAN = np.dtype([(name, "<i8") for name in ("start", "stride", "width", "rows", "first")])
_SPAN_WORDS, _COPY_WORDS = SPAN.itemsize // 8, COPY.itemsize // 8
_MOST_SPANS = 4 * TABLE_LINES
_SCRATCH_BYTES = 8 << 20


class HostSpan(NamedTuple):
    """Rows that are downloaded whole: logits, and dtypes that the fused kernel does not read."""

    dtype: torch.dtype
    span: tuple[int, int, int, int, int]  # a `SPAN`
    is_logits: bool


@dataclass(eq=False)
class Staging:
    """What one replay copies and summarizes. Targets and picks are offsets from its own start."""

    lines: NDArray[np.int64]
    copies: NDArray[np.void]  # COPY; `picks` is -1 for a tensor's first rows
    spans: dict[torch.dtype, NDArray[np.void]]
    on_host: list[HostSpan]
    rows: int
    nbytes: int


class Stage:
    """One for each device, shared by its graphs. A stream's order keeps their uses apart."""

    @isolated
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failure = ""  # why its probes must not be used
        self.table = self._words((TABLE_LINES + COPIES_PER_PROBE) * _COPY_WORDS)
        self.memory = torch.empty(0, dtype=torch.uint8, device=device)
        self._spans, self._picks = self._words(_MOST_SPANS * _SPAN_WORDS), self._words(RESULT_ROWS)
        self._results = torch.empty(RESULT_ROWS, ROW_WORDS, dtype=torch.int32, device=device)
        self._scratch = self.memory
        self._kernels: dict[torch.dtype, FusedKernel | None] = {}
        self._typed: dict[torch.dtype, Tensor] = {}
        self._loaded: dict[Staging, tuple[int, dict[torch.dtype, Tensor]]] = {}
        self._loaded_picks = b""
        self._stream: Any = None
        self.renew_scratch()

    @property
    def nbytes(self) -> int:
        held = (self.table, self.memory, self._spans, self._picks, self._results)
        return sum(tensor.nbytes for tensor in held) + _SCRATCH_BYTES

    @isolated
    def reserve(self, nbytes: int, dtypes: set[torch.dtype]) -> None:
        """Make room for a graph, and try the kernels that it needs. This waits for the device."""
        stream = current_stream(self.device)
        for dtype in dtypes - self._kernels.keys():
            usable = uses_triton(self.device) and dtype is not torch.bool
            kernel = self._kernels[dtype] = (
                kernel_for(self.device, dtype, stream) if usable else None
            )
            if kernel is not None:
                self._typed[dtype] = torch.empty(1, dtype=dtype, device=self.device)
                kernel.try_spans(self.device, dtype)
        if min(nbytes, STAGE_BYTES) > len(self.memory):
            self._loaded = {}
            self._follow_stream()
            self.table.fill_(-1)
            if stream is not None:
                stream.synchronize()
            size = min(max(nbytes, 2 * len(self.memory)), STAGE_BYTES)
            self.memory = self.memory.new_empty(0)  # so that both are never held at once
            self.memory = self.memory.new_empty(size)

    def reads(self, dtype: torch.dtype) -> bool:
        kernel = self._kernels.get(dtype)
        return kernel is not None and kernel.trusted

    @isolated
    def renew_scratch(self) -> None:
        """Before a capture, during which the host's pool would serve any allocation."""
        if len(self._scratch) < _SCRATCH_BYTES // 4:
            self._scratch = torch.zeros(_SCRATCH_BYTES, dtype=torch.uint8, device=self.device)

    def scratch(self, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        """A small tensor for one graph's own use, if there is room."""
        size = shape.numel() * dtype.itemsize
        if not 0 < size <= min(len(self._scratch), _SCRATCH_BYTES // 8):
            return None
        taken, self._scratch = self._scratch[:size], self._scratch[aligned(size) :]
        return taken.view(dtype).view(shape)

    @isolated
    def load(self, stagings: list[Staging], picks: list[NDArray[np.int64]]) -> None:
        """Tell the probes what to copy in the next replay. Only what has changed is uploaded."""
        self._follow_stream()
        if list(self._loaded) != stagings:
            self._load_tables(stagings, [len(each) for each in picks])
        rows = np.concatenate(picks)
        if rows.tobytes() != self._loaded_picks:
            self._loaded_picks = b""
            self._upload(self._picks, rows)
            self._loaded_picks = rows.tobytes()

    @isolated
    def rows_at(
        self, staging: Staging, start: int, shape: tuple[int, int], dtype: torch.dtype
    ) -> Tensor:
        start += self._loaded[staging][0]
        return (
            self.memory[start : start + shape[0] * shape[1] * dtype.itemsize]
            .view(dtype)
            .view(shape)
        )

    @isolated
    def summarize(self, staging: Staging) -> "StagedSummaries":
        """After the replay: one launch for each dtype, then the downloads."""
        (base, spans), stream = self._loaded[staging], current_stream(self.device)
        for dtype, table in spans.items():
            kernel, most = self._kernels[dtype], int(staging.spans[dtype]["rows"].max())
            assert kernel is not None
            kernel.launch_spans(self._typed[dtype], table, self._results, most)
        start = min((each.span[0] for each in staging.on_host), default=staging.nbytes)
        parts = (
            self._results[: staging.rows * bool(spans)],
            self.memory[base + start : base + staging.nbytes],
        )
        downloads = [
            Download(p if stream else p.clone(), stream) if len(p) else None for p in parts
        ]
        return StagedSummaries(staging, start, *downloads)

    def _load_tables(self, stagings: list[Staging], picks: list[int]) -> None:
        self._loaded, loaded = {}, {}
        table = np.zeros(
            max(int(each.lines.max(initial=0)) for each in stagings) + COPIES_PER_PROBE, COPY
        )
        table["probe"] = -1
        spans, base, picks_at, first_span = [np.zeros(0, SPAN)], 0, self._picks.data_ptr(), 0
        for staging, pick_count in zip(stagings, picks, strict=True):
            copies, address, tables = staging.copies.copy(), self.memory.data_ptr() + base, {}
            copies["target"] += address
            copies["picks"] = np.where(copies["picks"] < 0, 0, picks_at + 8 * copies["picks"])
            table[staging.lines] = copies
            for dtype, own in staging.spans.items():
                spans.append(own.copy())
                spans[-1]["start"] += address
                tables[dtype] = self._spans.view(-1, _SPAN_WORDS)[
                    first_span : first_span + len(own)
                ]
                first_span += len(own)
            loaded[staging] = base, tables
            base, picks_at = base + staging.nbytes, picks_at + 8 * pick_count
        if base > len(self.memory) or sum(picks) > len(self._picks):
            raise RuntimeError("the rows do not fit the stage")
        self._upload(self.table, table.view(np.int64))
        self._upload(self._spans, np.concatenate(spans).view(np.int64))
        self._loaded = loaded

    def _upload(self, target: Tensor, values: NDArray[np.int64]) -> None:
        if len(values):
            target[: len(values)].copy_(pinned(values, self.device), non_blocking=True)

    def _follow_stream(self) -> None:
        stream = current_stream(self.device)
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream

    def _words(self, count: int) -> Tensor:
        return torch.full((count,), -1, dtype=torch.int64, device=self.device)


class StagedSummaries:
    def __init__(
        self, staging: Staging, start: int, results: Download | None, values: Download | None
    ) -> None:
        self.rows = staging.rows
        self.nbytes = staging.rows * ROW.itemsize + staging.nbytes - start
        self._on_host, self._start = staging.on_host, start
        self._results, self._values = results, values

    @isolated
    def collect(self) -> tuple[Rows, Rows]:
        rows = np.zeros(self.rows, ROW)
        if self._results is not None:
            rows.view(np.int32)[:] = self._results.result().reshape(-1)
        batch, places = Batch(), [np.zeros(0, np.int64)]
        octets = self._values and torch.from_numpy(self._values.result())
        for dtype, (start, stride, width, count, first), is_logits in self._on_host:
            assert isinstance(octets, Tensor)
            values = octets[start - self._start :].view(dtype)
            matrix = values.as_strided((count, width), (stride // dtype.itemsize, 1))
            if is_logits:
                batch.add_logits(matrix, width)
            else:
                batch.add(matrix, width)
                places.append(np.arange(first, first + count))
        batch.seal()
        rows[np.concatenate(places)], top = batch.collect()
        self._results = self._values = None
        return rows, top


def aligned(size: Any) -> Any:
    return -(-size // ALIGNMENT) * ALIGNMENT
