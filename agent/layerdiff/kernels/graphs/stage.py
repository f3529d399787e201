"""The device memory to which a graph's probes copy rows, and from which those are summarized."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.kernels.batch import Batch
from layerdiff.kernels.choice import uses_triton
from layerdiff.kernels.float8 import scaled
from layerdiff.kernels.gpu.triton_trial import FusedKernel, kernel_for
from layerdiff.kernels.graphs.copies import COPIES_PER_PROBE, COPY, TABLE_LINES
from layerdiff.kernels.streams import Download, current_stream, on_stream, pinned
from layerdiff.kernels.tensors import isolated
from layerdiff.kernels.torch_ops import ROW_WORDS
from layerdiff_core.rows import ROW, Rows

STAGE_BYTES = 160 << 20
RESULT_ROWS = 1 << 16
ALIGNMENT = 16
# One summary for each row of a staged tensor, or of some of its columns.
SPAN = np.dtype([(name, "<i8") for name in ("start", "stride", "width", "rows", "first")])
_SPAN_WORDS, _COPY_WORDS = SPAN.itemsize // 8, COPY.itemsize // 8
_MOST_SPANS = 4 * TABLE_LINES
_SCRATCH_BYTES = 8 << 20


class Scales(NamedTuple):
    """Where the scales of staged float8 codes lie: `width` of them for each row."""

    dtype: torch.dtype
    start: int
    width: int


class HostSpan(NamedTuple):
    """Rows that are downloaded whole: logits, scaled codes, and what the kernel does not read."""

    dtype: torch.dtype
    span: tuple[int, int, int, int, int]  # a `SPAN`
    is_logits: bool
    scales: Scales | None = None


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
    """One for each device, shared by its graphs. A stream's order keeps their uses apart.

    Replays put their rows one after another, until `summarize` reads them all.
    """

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
        self._staged: list[StagedSummaries] = []  # not summarized yet
        # What the tables on the device were made from, so that equal ones are not sent again.
        self._loaded: list[tuple[Staging, int]] = []
        self._loaded_lines = 0
        self._loaded_picks = b""
        self._spanned: list[tuple[Staging, int]] = []
        self._launches: list[tuple[torch.dtype, Tensor, int]] = []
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
            self.summarize()
            self._loaded, self._spanned = [], []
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
        """Call it before a capture: memory allocated during one comes from the host's pool."""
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
    def load(
        self, stagings: list[Staging], picks: list[NDArray[np.int64]]
    ) -> "list[StagedSummaries]":
        """Tell the probes what to copy in the next replay. Only what has changed is uploaded."""
        if not self._has_room([each.staging for each in self._staged] + stagings):
            self.summarize()
        rows = np.concatenate(picks)
        if not self._has_room(stagings) or len(rows) > len(self._picks):
            raise RuntimeError("the rows do not fit the stage")
        self._follow_stream()
        base, placed = sum(each.staging.nbytes for each in self._staged), []
        for staging in stagings:
            placed.append((staging, base))
            base += staging.nbytes
        if placed != self._loaded:
            self._load_table(placed, [len(each) for each in picks])
        if rows.tobytes() != self._loaded_picks:
            self._loaded_picks = b""
            self._upload(self._picks, rows)
            self._loaded_picks = rows.tobytes()
        staged = [StagedSummaries(*each) for each in placed]
        self._staged += staged
        return staged

    @isolated
    def rows_at(
        self,
        staged: "StagedSummaries",
        start: int,
        shape: tuple[int, int],
        dtype: torch.dtype,
        scales: Scales | None = None,
    ) -> Tensor:
        """Rows of the latest replay. The next one may overwrite them."""
        span = HostSpan(dtype, (start, shape[1] * dtype.itemsize, shape[1], shape[0], 0), False)
        return _matrix(self.memory, staged.base, span._replace(scales=scales))

    @isolated
    def summarize(self) -> None:
        """Start the summaries of all staged rows: one launch for each dtype, then the downloads."""
        staged, self._staged, stream = self._staged, [], self._stream
        if not staged:
            return

        def download(part: Tensor) -> Download | None:
            return Download(part if stream else part.clone(), stream) if len(part) else None

        with on_stream(stream):
            if (placed := [(each.staging, each.base) for each in staged]) != self._spanned:
                self._load_spans(placed)
            for dtype, spans, most in self._launches:
                kernel = self._kernels[dtype]
                assert kernel is not None
                kernel.launch_spans(self._typed[dtype], spans, self._results, most)
            rows = sum(each.rows for each in staged) if self._launches else 0
            results, first = download(self._results[:rows]), 0
            for each in staged:
                values = self.memory[each.base + each.host_start : each.base + each.staging.nbytes]
                each.downloads = results, first, download(values)
                first += each.rows

    def _has_room(self, stagings: list[Staging]) -> bool:
        return (
            sum(each.nbytes for each in stagings) <= len(self.memory)
            and sum(each.rows for each in stagings) <= RESULT_ROWS
            and sum(len(own) for each in stagings for own in each.spans.values()) <= _MOST_SPANS
        )

    def _load_table(self, placed: list[tuple[Staging, int]], picks: list[int]) -> None:
        # Overwrite every line of the last table. One that stayed would go on copying.
        lines = max(int(staging.lines.max(initial=0)) for staging, _ in placed) + COPIES_PER_PROBE
        self._loaded, self._loaded_lines = [], max(lines, self._loaded_lines)
        table = np.zeros(self._loaded_lines, COPY)
        table["probe"] = -1
        picks_at = self._picks.data_ptr()
        for (staging, base), count in zip(placed, picks, strict=True):
            copies = staging.copies.copy()
            copies["target"] += self.memory.data_ptr() + base
            copies["picks"] = np.where(copies["picks"] < 0, 0, picks_at + 8 * copies["picks"])
            table[staging.lines] = copies
            picks_at += 8 * count
        self._upload(self.table, table.view(np.int64))
        self._loaded, self._loaded_lines = placed, lines

    def _load_spans(self, placed: list[tuple[Staging, int]]) -> None:
        self._spanned, self._launches = [], []
        by_dtype: dict[torch.dtype, list[NDArray[np.void]]] = {}
        first = 0
        for staging, base in placed:
            for dtype, own in staging.spans.items():
                moved = own.copy()
                moved["start"] += self.memory.data_ptr() + base
                moved["first"] += first
                by_dtype.setdefault(dtype, []).append(moved)
            first += staging.rows
        tables, unused = [np.zeros(0, SPAN)], self._spans.view(-1, _SPAN_WORDS)
        for dtype, parts in by_dtype.items():
            tables.append(spans := np.concatenate(parts))
            self._launches.append((dtype, unused[: len(spans)], int(spans["rows"].max())))
            unused = unused[len(spans) :]
        self._upload(self._spans, np.concatenate(tables).view(np.int64))
        self._spanned = placed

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
    """The summaries of one `Staging`, whose rows lie at `base` on the stage."""

    def __init__(self, staging: Staging, base: int) -> None:
        self.staging, self.base, self.rows = staging, base, staging.rows
        starts = [each.span[0] for each in staging.on_host]
        starts += [each.scales.start for each in staging.on_host if each.scales]
        self.host_start = min(starts, default=staging.nbytes)
        self.nbytes = staging.rows * ROW.itemsize + staging.nbytes - self.host_start
        # `Stage.summarize` sets the kernel's results, where ours begin, and the whole rows.
        self.downloads: tuple[Download | None, int, Download | None] | None = None

    @isolated
    def collect(self) -> tuple[Rows, Rows]:
        if self.downloads is None:
            raise RuntimeError("the stage was not summarized")
        (results, at, values), self.downloads = self.downloads, None
        rows = np.zeros(self.rows, ROW)
        if results is not None:
            rows.view(np.int32)[:] = results.result()[at : at + self.rows].reshape(-1)
        batch, places = Batch(), [np.zeros(0, np.int64)]
        octets = values and torch.from_numpy(values.result())
        for each in self.staging.on_host:
            assert isinstance(octets, Tensor)
            matrix, (_, _, width, count, first) = _matrix(octets, -self.host_start, each), each.span
            if each.is_logits:
                batch.add_logits(matrix, width)
            else:
                batch.add(matrix, width)
                places.append(np.arange(first, first + count))
        batch.seal()
        rows[np.concatenate(places)], top = batch.collect()
        return rows, top


def _matrix(octets: Tensor, base: int, rows: HostSpan) -> Tensor:
    """The values of a span whose offsets count from `base`."""

    def view(dtype: torch.dtype, start: int, stride: int, width: int) -> Tensor:
        size = (count - 1) * stride + width * dtype.itemsize
        values = octets[base + start : base + start + size].view(dtype)
        return values.as_strided((count, width), (stride // dtype.itemsize, 1))

    start, stride, width, count, _ = rows.span
    matrix = view(rows.dtype, start, stride, width)
    if rows.scales is None:
        return matrix
    dtype, start, width = rows.scales
    return scaled(matrix, view(dtype, start, width * dtype.itemsize, width))


def aligned(size: Any) -> Any:
    return -(-size // ALIGNMENT) * ALIGNMENT
