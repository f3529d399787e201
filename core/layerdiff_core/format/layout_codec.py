"""Layouts as compressed JSON. Decode steps repeat theirs, so both directions are cached."""

import json
import os
import threading
import zlib
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter

from layerdiff_core.errors import FrameError, FrameTooLargeError
from layerdiff_core.format import limits
from layerdiff_core.records import Call, Layout, TensorSpec

_PARTS = TypeAdapter(tuple[tuple[Call, ...], tuple[TensorSpec, ...]])
_encoded: WeakKeyDictionary[Layout, bytes] = WeakKeyDictionary()

# Bounded in bytes too: a few hundred compressed bytes can stand for a huge layout.
_CACHED_LAYOUTS = 64
_CACHED_BYTES = 16 << 20
_decoded: dict[bytes, tuple[Layout, int]] = {}  # the most recently used comes last
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def encode_layout(layout: Layout) -> bytes:
    if layout not in _encoded:
        text = json.dumps([layout.calls, layout.tensors], separators=(",", ":"))
        _encoded[layout] = zlib.compress(text.encode(), 4)
    return _encoded[layout]


def decode_layout(data: bytes) -> tuple[Layout, int]:
    """The layout, and its size as text."""
    with _lock:
        if known := _decoded.pop(data, None):
            _decoded[data] = known
            return known
    text = inflate(data, limits.HEADER_BYTES, "layout")
    layout = Layout(*_PARTS.validate_json(text))
    _check_tensors(layout)
    _check_calls(layout)
    with _lock:
        _decoded[data] = layout, len(text)
        while len(_decoded) > _CACHED_LAYOUTS or _cached_bytes() > _CACHED_BYTES:
            del _decoded[next(iter(_decoded))]
    return layout, len(text)


def _cached_bytes() -> int:
    return sum(len(data) + size for data, (_, size) in _decoded.items())


def inflate(data: bytes | memoryview, limit: int, what: str) -> bytes:
    inflater = zlib.decompressobj()
    plain = inflater.decompress(data, limit + 1)
    if len(plain) > limit:
        raise FrameTooLargeError(f"The frame's {what} expands beyond its limit of {limit} bytes.")
    if not inflater.eof:
        raise FrameError(f"The frame's {what} is cut short.")
    return plain


def _check_tensors(layout: Layout) -> None:
    for tensor in layout.tensors:
        columns = [n for segment in tensor.segments for n in (segment.width, segment.offset or 0)]
        if not columns or not all(0 <= n <= limits.ROW_WIDTH for n in columns):
            raise FrameError("A tensor of the frame has no segments, or an impossible width.")
        if not 0 <= tensor.rows <= limits.FRAME_ROWS or not -1 <= tensor.axis < limits.LAYOUT_CALLS:
            raise FrameError("A tensor of the frame has an impossible row count or axis.")
        if not all(0 <= size < 1 << 63 for size in tensor.shape):
            raise FrameError("A tensor of the frame has an impossible shape.")


def _check_calls(layout: Layout) -> None:
    if len(layout.calls) > limits.LAYOUT_CALLS:
        raise FrameTooLargeError(
            f"A pass has {len(layout.calls)} calls; the limit is {limits.LAYOUT_CALLS}. "
            "Record fewer modules with LAYERDIFF_INCLUDE."
        )
    enclosing: list[int] = []
    for index, call in enumerate(layout.calls):
        while enclosing and enclosing[-1] != call.parent:
            enclosing.pop()
        if not enclosing and call.parent != -1:
            raise FrameError("The calls of a pass are not in order of entry.")
        enclosing.append(index)
        if len(enclosing) > limits.CALL_DEPTH:
            raise FrameTooLargeError(f"Calls nest deeper than the limit of {limits.CALL_DEPTH}.")
        if max(len(call.module), len(call.cls)) > limits.MODULE_LENGTH:
            raise FrameTooLargeError(
                f"A module's name is longer than the limit of {limits.MODULE_LENGTH} characters."
            )
        if not all(0 <= tensor < len(layout.tensors) for _, tensor in call.inputs + call.outputs):
            raise FrameError("A call refers to a tensor that its pass does not have.")
