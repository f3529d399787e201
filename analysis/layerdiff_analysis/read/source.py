"""What the analysis needs of a stored run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from layerdiff_core.format.codec import decode_frame, open_frame
from layerdiff_core.format.frame import FrameKey, RunInfo


class RunSource(Protocol):
    @property
    def info(self) -> RunInfo: ...

    def frame_keys(self) -> Iterable[FrameKey]:
        """The frames that have arrived by now, in any order."""

    def read_frame(self, key: FrameKey) -> bytes: ...


class HeldRun:
    """A `RunSource` over encoded frames in memory."""

    def __init__(self, frames: Iterable[bytes]) -> None:
        self._frames: dict[FrameKey, bytes] = {}
        for data in frames:
            frame = decode_frame(data)
            self._frames[frame.key], self.info = data, frame.run

    def frame_keys(self) -> list[FrameKey]:
        return sorted(self._frames)

    def read_frame(self, key: FrameKey) -> bytes:
        return self._frames[key]


class FileRun:
    """A `RunSource` over frames that are named as in the spool."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[FrameKey, Path] = {}
        for path in paths:
            stream, _, seq = path.stem.partition("-")
            self._paths[FrameKey(stream, int(seq))] = path
        smallest = min(self._paths.values(), key=lambda path: path.stat().st_size)
        self.info = open_frame(smallest.read_bytes())[0].run

    def frame_keys(self) -> list[FrameKey]:
        return sorted(self._paths)

    def read_frame(self, key: FrameKey) -> bytes:
        return self._paths[key].read_bytes()
