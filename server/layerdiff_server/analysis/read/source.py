"""What the analysis needs of a stored run."""

from collections.abc import Iterable
from typing import Protocol

from layerdiff_core.codec import decode_frame
from layerdiff_core.frame import FrameKey, RunInfo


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
