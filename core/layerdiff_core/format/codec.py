"""Frames to bytes and back. docs/format.md describes the layout."""

import base64
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import Field, ValidationError

from layerdiff_core.errors import FrameError, FrameTooLargeError, NewerFormatError
from layerdiff_core.events import Event, EventModel
from layerdiff_core.format import limits
from layerdiff_core.format.buffers import Bytes
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo
from layerdiff_core.format.layout_codec import decode_layout, encode_layout, inflate
from layerdiff_core.format.row_codec import StoredRows, most_bytes, write_rows
from layerdiff_core.records import TOKEN, ContextValue, Layout, Pass
from layerdiff_core.rows import BUCKETS, ROW, TOP
from layerdiff_core.schedule import Schedule

MAGIC = b"LDFR"
VERSION = 2
MEDIA_TYPE = "application/vnd.layerdiff.frame"

_PREFIX = struct.Struct("<4sIIIQ")  # magic, version, the index's CRC-32 and size, the body's size
_SIZES = struct.Struct("<III")  # the body's CRC-32, then the sizes of its table and of the header
_VERSION_1_RECORD = 176

# Over all passes. They share layouts, so a small frame could otherwise ask for endless work.
_FRAME_ENTRIES = 50_000_000
_MOST_VERSIONS = 256  # a higher number is damage
_NO_ROWS = np.zeros(0, ROW)
_TORN = "The frame is torn or damaged: its length or checksum is wrong."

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
    logprobs: str = ""  # base64 of float32


class _Header(EventModel):
    run: RunInfo
    stream: StreamInfo
    seq: int = Field(ge=0, lt=1 << 31)
    layouts: list[_Count] = Field(max_length=limits.FRAME_PASSES)  # sizes in bytes
    counts: _Count = 0  # the size of the table, in version 1
    passes: list[_PassHeader] = Field(max_length=limits.FRAME_PASSES)
    events: list[Event]
    resumes_at: int = Field(0, ge=0, le=1 << 31)


def encode_frame(frame: Frame) -> bytes:
    return bytes(frame_buffer(frame))


def frame_buffer(frame: Frame) -> memoryview:
    """The frame's bytes. One pass moves each row from the kernel's output to its place in them."""
    head, *tables = _index_parts(frame)
    index = b"".join([head, *tables])
    body = _PREFIX.size + _SIZES.size + len(index)
    wholes = [item.whole for item in frame.passes if item.whole]
    rows = sum(len(item.rows) for item in frame.passes)
    # NumPy asks for huge pages, and memory that is never written costs nothing.
    buffer, end = np.empty(body + sum(map(len, wholes)) + most_bytes(rows), np.uint8), body
    for whole in wholes:
        buffer.data[end : end + len(whole)] = whole
        end += len(whole)
    records, table = write_rows(frame.passes, buffer[end:])
    buffer.resize(end + records + table, refcheck=False)
    data = buffer.data
    data[body - len(index) : body] = index
    _SIZES.pack_into(data, _PREFIX.size, zlib.crc32(data[body:]), table, len(head))
    checksum = zlib.crc32(data[_PREFIX.size : body])
    _PREFIX.pack_into(data, 0, MAGIC, VERSION, checksum, body - _PREFIX.size, len(data) - body)
    return data


def _index_parts(frame: Frame) -> list[bytes]:
    """The header, the layouts, and each pass's arrays."""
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
        ]
    header = _Header(
        run=frame.run,
        stream=frame.stream,
        seq=frame.seq,
        layouts=[len(layout) for layout in layouts],
        passes=headers,
        events=frame.events,
        resumes_at=frame.resumes_at,
    )
    return [zlib.compress(header.model_dump_json().encode(), 1), *layouts, *arrays]


def decode_frame(data: Bytes) -> Frame:
    """Read and check a frame. Anything wrong with the bytes raises `FrameError`."""
    return OpenFrame(data).with_rows()


def index_size(start: Bytes) -> int:
    """How many of a frame's first bytes an `OpenFrame` needs. Version 1 has no index apart."""
    version, _, index, body = _read_prefix(start)
    return _PREFIX.size + index + body * (version == 1)


def frame_checksum(data: Bytes) -> int:
    """The checksum that a frame carries, which tells a resent frame from a different one."""
    return _read_prefix(data)[1]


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


class OpenFrame:
    """A frame whose rows, nearly all of its bytes, stay where they are until they are asked for.

    `frame` has no rows and no whole tensors, and needs only the first `index_size` bytes.
    """

    @_as_frame_errors()
    def __init__(self, data: Bytes) -> None:
        version, checksum, head_size, body_size = _read_prefix(data)
        view, size, end = memoryview(data), _PREFIX.size + head_size + body_size, index_size(data)
        if not end <= len(view) <= size or zlib.crc32(view[_PREFIX.size : end]) != checksum:
            raise FrameError(_TORN)
        reader, self.has_body = _Reader(view[_PREFIX.size : end]), len(view) == size
        if version > 1:
            body_checksum, table_size, head_size = _SIZES.unpack(reader.take(_SIZES.size))
        header, layouts = _read_header(reader, head_size)
        self._starts = np.cumsum([0, *(layout.row_starts[-1] for layout in layouts)]).tolist()
        if (rows := self._starts[-1]) > limits.FRAME_ROWS:
            raise FrameTooLargeError(
                f"The frame has {rows} rows; the limit is {limits.FRAME_ROWS}."
            )
        self.size = size
        self.has_whole = any(item.whole for item in header.passes)
        self._wholes: list[memoryview] = []
        listed = zip(header.passes, layouts, strict=True)
        if version == 1:
            table, records = reader.take(header.counts), reader.take(rows * _VERSION_1_RECORD)
            passes = []
            for item, layout in listed:
                passes.append(_read_pass(reader, item, layout))
                self._wholes.append(reader.take(item.whole))
            self._read_rows = partial(StoredRows.read_version_1, records, table, rows)
        else:
            passes = [_read_pass(reader, item, layout) for item, layout in listed]
        if len(reader.rest):
            raise FrameError("The frame is longer than its header says.")
        if version > 1 and self.has_body:
            body = _Reader(view[end:])
            if zlib.crc32(body.rest) != body_checksum:
                raise FrameError(_TORN)
            self._wholes = [body.take(item.whole) for item in header.passes]
            records = body.take(max(len(body.rest) - table_size, 0))
            self._read_rows = partial(StoredRows.read, records, body.take(table_size), rows)
        self.frame = Frame(
            header.run, header.stream, header.seq, passes, header.events, header.resumes_at
        )

    @cached_property
    @_as_frame_errors()
    def rows(self) -> StoredRows:
        """Those of all passes, numbered in order."""
        if not self.has_body:
            raise FrameError(_TORN)
        return self._read_rows()

    def first_row(self, index: int) -> int:
        return int(self._starts[index])

    def whole(self, index: int) -> bytes:
        return bytes(self._wholes[index])

    def complete(self, index: int) -> Pass:
        """The pass with its rows and its whole tensors."""
        numbers = np.arange(*self._starts[index : index + 2])
        rows = self.rows.take(numbers, np.empty(len(numbers), ROW))
        return replace(self.frame.passes[index], rows=rows, whole=self.whole(index))

    def with_rows(self, dtype: np.dtype[np.void] = ROW) -> Frame:
        """The whole frame. With `STATISTICS` as `dtype`, its rows lack their hashes and sums."""
        rows = self.rows.take(np.arange(self._starts[-1]), np.empty(self._starts[-1], dtype))
        passes = [
            replace(item, rows=rows[self._starts[n] : self._starts[n + 1]], whole=self.whole(n))
            for n, item in enumerate(self.frame.passes)
        ]
        return replace(self.frame, passes=passes)


def _read_prefix(data: Bytes) -> tuple[int, int, int, int]:
    """The version, the checksum, and two sizes."""
    if len(data) > limits.FRAME_BYTES:
        raise FrameTooLargeError(f"The frame is larger than {limits.FRAME_BYTES} bytes.")
    if len(data) < _PREFIX.size or data[:4] != MAGIC:
        raise FrameError("This is not a layerdiff frame: it does not start with LDFR.")
    _, version, checksum, head_size, body_size = _PREFIX.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise (NewerFormatError if VERSION < version < _MOST_VERSIONS else FrameError)(
            f"The frame has format version {version}, and this layerdiff reads up to {VERSION}. "
            "Upgrade layerdiff here."
        )
    if head_size + body_size > limits.FRAME_BYTES:
        raise FrameError(_TORN)
    return version, checksum, head_size, body_size


def _read_header(reader: _Reader, size: int) -> tuple[_Header, list[Layout]]:
    """The header, and the layout of each pass."""
    text = inflate(reader.take(size), limits.HEADER_BYTES, "header")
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
    return header, used


def _read_pass(reader: _Reader, header: _PassHeader, layout: Layout) -> Pass:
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
        rows=_NO_ROWS,
        top=top,
        context=header.context,
        requests=header.requests,
        conditions=conditions,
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
