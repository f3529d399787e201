"""Which commit a run was recorded at."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from layerdiff_core.format import limits


class GitState(BaseModel):
    model_config = ConfigDict(frozen=True)

    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
    # Empty on a detached head.
    branch: Annotated[str, Field(max_length=limits.NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f]*$")] = (
        ""
    )
    dirty: bool | None = None  # tracked files have changes; None if git took too long to say
    # These two put commits in their own order, whenever their runs were recorded.
    time: Annotated[int, Field(ge=0, lt=1 << 40)] | None = None  # of the commit, in Unix seconds
    depth: Annotated[int, Field(ge=0, lt=1 << 40)] | None = None  # None in a shallow clone

    def __str__(self) -> str:
        branch = f" on {self.branch}" if self.branch else ""
        return f"{self.commit[:8]}{branch}{', dirty' if self.dirty else ''}"
