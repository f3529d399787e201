"""What the analysis needs of a stored run."""

from collections.abc import Iterable
from typing import Protocol

from layerdiff_core.frame import FrameKey, RunInfo


class RunSource(Protocol):
    @property
    def info(self) -> RunInfo: ...

    def frame_keys(self) -> Iterable[FrameKey]:
        """The frames that have arrived by now, in any order."""

    def read_frame(self, key: FrameKey) -> bytes: ...
