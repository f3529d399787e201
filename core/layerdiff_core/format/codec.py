"""Frames to bytes and back. docs/format.md describes the layout."""

import base64
import io
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import Field, ValidationError

from layerdiff_core.errors import FrameError, FrameTooLargeError, NewerFormatError
from layerdiff_core.events import Event, EventModel
from layerdiff_core.format import limits
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo
from layerdiff_core.format.layout_codec import decode_layout, encode_layout, inflate
from layerdiff_core.records import TOKEN, ContextValue, Layout, Pass
from layerdiff_core.rows import BUCKETS, ROW, TOP, Rows
from layerdiff_core.schedule import Schedule

MAGIC = b"LDFR"
VERSION = 1
MEDIA_TYPE = "application/vnd.layerdiff.frame"

_PREFIX = struct.Struct("<4sIIIQ")  # magic, version, CRC-32 of the rest, header size, body size
# A row's measurements do not compress. Its counts, which follow them, are nearly all zero.
_ROW_PARTS = np.dtype([("measures", "V176"), ("counts", "V24")])

# Over all passes. They share layouts, so a small frame could otherwise ask for endless work.
_FRAME_ENTRIES = 50_000_000
_ROWS_AT_ONCE = 2048
_MOST_VERSIONS = 256  # a higher number is damage

_Count = Annotated[int, Field(ge=0, lt=1 << 62)]


class _PassHeader(EventModel):
    root: str = Field(max_length=limits.MODULE_LENGTH)
    step: _Count
    layout: _Count
    tokens: _Count
    axes: _Count
    conditions: _Count
    whole: _Count
    context: dict[str, ContextValue]
    requests: tuple[str, ...]
    time: float | None = Field(None, ge=0, le=1e11)
    schedule: Schedule | None = None
    logprobs: str = ""  # base64 of float32; in the header, where an older reader ignores it


class _Header(EventModel):
    run: RunInfo
    stream: StreamInfo
    seq: int = Field(ge=0, lt=1 << 31)
    layouts: list[_Count] = Field(max_length=limits.FRAME_PASSES)  # sizes in bytes
    counts: _Count  # size in bytes
    passes: list[_PassHeader] = Field(max_length=limits.FRAME_PASSES)
    events: list[Event]
    resumes_at: int = Field(0, ge=0, le=1 << 31)


def encode_frame(frame: Frame) -> bytes:
    layouts: dict[bytes, int] = {}
    headers = []
    arrays: list[bytes] = []
    for item in frame.passes:
        headers.append(
            _PassHeader(
                root=item.root,
                step=item.step,
                layout=layouts.setdefault(encode_layout(item.layout), len(layouts)),
                tokens=len(item.tokens),
                axes=len(item.axes),
                conditions=len(item.conditions),
                whole=len(item.whole),
                context=item.context,
                requests=item.requests,
                time=item.time,
                schedule=item.schedule,
                logprobs=base64.b64encode(item.logprobs.astype("<f4").tobytes()).decode(),
            )
        )
        arrays += [
            item.tokens.tobytes(),
            item.axes.astype("<i4").tobytes(),
            item.top.tobytes(),
            item.conditions.astype("<f4").tobytes(),
            item.whole,
        ]
    parts = [item.rows.view(_ROW_PARTS) for item in frame.passes]
    counts = zlib.compress(b"".join(part["counts"].tobytes() for part in parts), 1)
    header = _Header(
        run=frame.run,
        stream=frame.stream,
        seq=frame.seq,
        layouts=[len(layout) for layout in layouts],
        counts=len(counts),
        passes=headers,
        events=frame.events,
        resumes_at=frame.resumes_at,
    )
    head = zlib.compress(header.model_dump_json().encode(), 1)
    # A few rows at a time, so that a large frame's rows are in memory twice and not three times.
    measures = (
        part["measures"][start : start + _ROWS_AT_ONCE].tobytes()
        for part in parts
        for start in range(0, len(part), _ROWS_AT_ONCE)
    )
    out, checksum = io.BytesIO(), 0
    out.seek(_PREFIX.size)
    for section in chain([head, *layouts, counts], measures, arrays):
        checksum = zlib.crc32(section, checksum)
        out.write(section)
    body_size = out.tell() - _PREFIX.size - len(head)
    out.seek(0)
    out.write(_PREFIX.pack(MAGIC, VERSION, checksum, len(head), body_size))
    return out.getvalue()


def decode_frame(data: bytes) -> Frame:
    """Read and check a frame. Anything wrong with the bytes raises `FrameError`."""
    frame, read_rows = open_frame(data)
    read_rows()
    return frame


def open_frame(data: bytes) -> tuple[Frame, Callable[[], None]]:
    """A frame whose rows, nearly all of its bytes, hold nothing until the function is called."""
    with _as_frame_errors():
        return _decode(data)


@contextmanager
def _as_frame_errors() -> Iterator[None]:
    try:
        yield
    except zlib.error as error:
        raise FrameError(f"A compressed part of the frame is damaged: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200]
        raise FrameError(f"The frame is not valid at {place!r}: {first['msg'][:200]}.") from None


def frame_checksum(data: bytes) -> int:
    """The checksum that a frame carries, which tells a resent frame from a different one."""
    return int(_PREFIX.unpack_from(data)[2])


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise FrameError("The frame is shorter than its header says.")
        part, self.rest = self.rest[:size], self.rest[size:]
        return part

    def array(self, dtype: DTypeLike, count: int) -> NDArray[Any]:
        """A copy, since a view would keep the frame's bytes alive."""
        return np.frombuffer(bytes(self.take(count * np.dtype(dtype).itemsize)), dtype)


def _decode(data: bytes) -> tuple[Frame, Callable[[], None]]:
    head_size, reader = _open(data)
    text = inflate(reader.take(head_size), limits.HEADER_BYTES, "header")
    header = _Header.model_validate_json(text)
    layouts, text_size = [], len(text)
    for size in header.layouts:
        layout, layout_size = decode_layout(bytes(reader.take(size)))
        layouts.append(layout)
        text_size += layout_size
        if text_size > limits.HEADER_BYTES:
            raise FrameTooLargeError(f"The frame's layouts exceed {limits.HEADER_BYTES} bytes.")
    if any(item.layout >= len(layouts) for item in header.passes):
        raise FrameError("A pass refers to a layout that its frame does not have.")
    used = [layouts[item.layout] for item in header.passes]
    if sum(len(layout.calls) + len(layout.tensors) for layout in used) > _FRAME_ENTRIES:
        raise FrameTooLargeError(f"The frame has over {_FRAME_ENTRIES} calls and tensors.")

    starts = np.cumsum([0, *(layout.row_starts[-1] for layout in used)])
    if (count := int(starts[-1])) > limits.FRAME_ROWS:
        raise FrameTooLargeError(f"The frame has {count} rows; the limit is {limits.FRAME_ROWS}.")
    counts = reader.take(header.counts)
    measures = reader.take(count * _ROW_PARTS["measures"].itemsize)
    rows = np.empty(count, ROW)
    passes = [
        _read_pass(reader, item, used[index], rows[starts[index] : starts[index + 1]])
        for index, item in enumerate(header.passes)
    ]
    if len(reader.rest):
        raise FrameError("The frame is longer than its header says.")
    frame = Frame(header.run, header.stream, header.seq, passes, header.events, header.resumes_at)
    return frame, partial(_read_rows, rows, measures, counts)


def _open(data: bytes) -> tuple[int, _Reader]:
    if len(data) > limits.FRAME_BYTES:
        raise FrameTooLargeError(f"The frame is larger than {limits.FRAME_BYTES} bytes.")
    if len(data) < _PREFIX.size or data[:4] != MAGIC:
        raise FrameError("This is not a layerdiff frame: it does not start with LDFR.")
    _, version, checksum, head_size, body_size = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise (NewerFormatError if VERSION < version < _MOST_VERSIONS else FrameError)(
            f"The frame has format version {version}, and this layerdiff reads {VERSION}. "
            "Upgrade layerdiff here."
        )
    rest = memoryview(data)[_PREFIX.size :]
    if len(rest) != head_size + body_size or zlib.crc32(rest) != checksum:
        raise FrameError("The frame is torn or damaged: its length or checksum is wrong.")
    return head_size, _Reader(rest)


@_as_frame_errors()
def _read_rows(rows: Rows, measures: memoryview, packed_counts: memoryview) -> None:
    expected = len(rows) * _ROW_PARTS["counts"].itemsize
    counts = inflate(packed_counts, expected, "table of counts")
    if len(counts) != expected:
        raise FrameError("The frame's table of counts does not fit its rows.")
    parts = rows.view(_ROW_PARTS)
    parts["measures"] = np.frombuffer(measures, _ROW_PARTS["measures"])
    parts["counts"] = np.frombuffer(counts, _ROW_PARTS["counts"])


def _read_pass(reader: _Reader, header: _PassHeader, layout: Layout, rows: Rows) -> Pass:
    tokens = reader.array(TOKEN, header.tokens)
    if not len(layout.rows_on_axis) <= header.axes <= limits.FRAME_ROWS:
        raise FrameError("A tensor refers to an axis that its pass does not have.")
    axes = reader.array("<i4", header.axes * header.tokens).reshape(header.axes, header.tokens)
    used = axes[: len(layout.rows_on_axis)]
    if (axes < -1).any() or (used >= layout.rows_on_axis[:, None]).any():
        raise FrameError("A token refers to a row that its tensor does not have.")
    top = reader.array(TOP, int(layout.top_starts[-1]))
    conditions = reader.array("<f4", header.conditions * BUCKETS).reshape(-1, BUCKETS)
    scheduled = (header.schedule.slots, header.schedule.cached) if header.schedule else ()
    for listed in (header.conditions, len(header.requests), *map(len, scheduled)):
        if listed and (tokens["sequence"] >= listed).any():
            raise FrameError("A token refers to a sequence that its pass does not have.")
    return Pass(
        root=header.root,
        step=header.step,
        layout=layout,
        tokens=tokens,
        axes=axes,
        rows=rows,
        top=top,
        context=header.context,
        requests=header.requests,
        conditions=conditions,
        whole=bytes(reader.take(header.whole)),
        time=header.time,
        schedule=header.schedule,
        logprobs=_read_logprobs(header),
    )


def _read_logprobs(header: _PassHeader) -> NDArray[np.float32]:
    try:
        values = np.frombuffer(base64.b64decode(header.logprobs, validate=True), "<f4")
    except ValueError:
        raise FrameError("A pass's log-probabilities are damaged.") from None
    if len(values) not in (0, header.tokens):
        raise FrameError("A pass's log-probabilities do not fit its tokens.")
    return values
