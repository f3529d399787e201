"""What the analysis needs of a stored run."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from layerdiff_core.format.buffers import Bytes, read_into_new
from layerdiff_core.format.codec import OpenFrame, index_size
from layerdiff_core.format.frame import FrameKey, RunInfo

_FIRST_BYTES = 256 << 10


class RunSource(Protocol):
    @property
    def info(self) -> RunInfo: ...

    def frame_keys(self) -> Iterable[FrameKey]:
        """The frames that have arrived by now, in any order."""

    def read_frame(self, key: FrameKey, first: int | None = None) -> Bytes:
        """With `first`, a source may stop after so many bytes."""


def read_index(source: RunSource, key: FrameKey) -> OpenFrame:
    """Open the frame without reading its rows, unless they are few."""
    data = source.read_frame(key, _FIRST_BYTES)
    return OpenFrame(
        data if len(data) >= index_size(data) else source.read_frame(key, index_size(data))
    )


class HeldRun:
    """A `RunSource` over encoded frames in memory."""

    def __init__(self, frames: Iterable[Bytes]) -> None:
        self._frames: dict[FrameKey, Bytes] = {}
        for data in frames:
            frame = OpenFrame(data).frame
            self._frames[frame.key], self.info = data, frame.run

    def frame_keys(self) -> list[FrameKey]:
        return sorted(self._frames)

    def read_frame(self, key: FrameKey, first: int | None = None) -> Bytes:
        return self._frames[key]


class FileRun:
    """A `RunSource` over frames that are named as in the spool."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[FrameKey, Path] = {}
        for path in paths:
            stream, _, seq = path.stem.partition("-")
            self._paths[FrameKey(stream, int(seq))] = path
        self.info = read_index(self, min(self._paths)).frame.run

    def frame_keys(self) -> list[FrameKey]:
        return sorted(self._paths)

    def read_frame(self, key: FrameKey, first: int | None = None) -> Bytes:
        with self._paths[key].open("rb") as file:
            return read_into_new(file.read, first or os.fstat(file.fileno()).st_size)
