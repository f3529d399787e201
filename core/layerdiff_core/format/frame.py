"""The frame: the immutable unit that is spooled, sent and stored."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from layerdiff_core.events import Event
from layerdiff_core.format import limits
from layerdiff_core.models.git_state import GitState
from layerdiff_core.records import Pass

# Only these ids ever become paths or object keys.
HexId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Name = Annotated[
    str, Field(min_length=1, max_length=limits.NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f]+$")
]


class RunInfo(BaseModel):
    """Every frame repeats this, so frames can arrive in any order."""

    model_config = ConfigDict(frozen=True)

    id: HexId
    name: Name
    project: Name = "default"
    tags: tuple[Name, ...] = Field((), max_length=limits.TAGS)
    started_at: float = Field(ge=0, le=1e11)  # Unix time
    git: GitState | None = None


class StreamInfo(BaseModel):
    """One process of a run."""

    model_config = ConfigDict(frozen=True)

    id: HexId
    rank: int = Field(0, ge=0, lt=1 << 20)
    world_size: int = Field(1, ge=1, le=1 << 20)
    host: str = Field(default="", max_length=255)  # empty if it was not recorded
    pid: int | None = Field(default=None, ge=0, lt=1 << 32)


class FrameKey(NamedTuple):
    stream: str
    seq: int


@dataclass(eq=False)
class Frame:
    run: RunInfo
    stream: StreamInfo
    seq: int  # counted from 0 in its stream, so a gap is a lost frame
    passes: list[Pass] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # The stream's absent frames below this number were left out on purpose, as by retention.
    resumes_at: int = 0

    @property
    def key(self) -> FrameKey:
        return FrameKey(self.stream.id, self.seq)
