"""A run as one file: a prefix, a JSON manifest, each frame after its size, then a size of 0."""

import struct
from collections.abc import Iterable, Iterator
from typing import IO

from pydantic import BaseModel, ValidationError

from layerdiff_core.errors import FrameError, FrameTooLargeError
from layerdiff_core.format import limits
from layerdiff_core.format.buffers import Bytes
from layerdiff_core.format.frame import RunInfo

MAGIC = b"LDRN"
VERSION = 1
MEDIA_TYPE = "application/vnd.layerdiff.run"
SUFFIX = ".ldrun"

_PREFIX = struct.Struct("<4sI")
_SIZE = struct.Struct("<Q")
_MANIFEST_BYTES = 1 << 20


class _Manifest(BaseModel):
    run: RunInfo  # its name and tags stand over those in the frames


def write_archive(run: RunInfo, frames: Iterable[Bytes]) -> Iterator[bytes]:
    """The file's bytes, piece by piece, from encoded frames."""
    manifest = _Manifest(run=run).model_dump_json().encode()
    yield _PREFIX.pack(MAGIC, VERSION) + _SIZE.pack(len(manifest)) + manifest
    for frame in frames:
        yield _SIZE.pack(len(frame))
        yield bytes(frame)
    yield _SIZE.pack(0)


def read_archive(file: IO[bytes]) -> tuple[RunInfo, Iterator[bytes]]:
    """The run, and its encoded frames. A file that was cut short raises at the cut."""
    prefix = file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size or prefix[:4] != MAGIC:
        raise FrameError("This is not an exported run. Make one with `layerdiff export`.")
    if (version := _PREFIX.unpack(prefix)[1]) != VERSION:
        raise FrameError(
            f"The exported run has format version {version}, and this layerdiff reads {VERSION}. "
            "Upgrade layerdiff here."
        )
    try:
        manifest = _Manifest.model_validate_json(_section(file, _MANIFEST_BYTES))
    except ValidationError:
        raise FrameError("The exported run's manifest is damaged. Export it again.") from None
    return manifest.run, _frames(file)


def _frames(file: IO[bytes]) -> Iterator[bytes]:
    while frame := _section(file, limits.FRAME_BYTES):
        yield frame
    if file.read(1):
        raise FrameError("The exported run has bytes after its end. Export it again.")


def _section(file: IO[bytes], limit: int) -> bytes:
    (size,) = _SIZE.unpack(_exactly(file, _SIZE.size))
    if size > limit:
        raise FrameTooLargeError(f"A part of the exported run is larger than {limit} bytes.")
    return _exactly(file, size)


def _exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) != size:
        raise FrameError("The exported run is cut short. Copy or export it again.")
    return data
