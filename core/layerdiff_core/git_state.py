"""Which commit a run was recorded at."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from layerdiff_core import limits


class GitState(BaseModel):
    model_config = ConfigDict(frozen=True)

    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
    # Empty on a detached head.
    branch: Annotated[str, Field(max_length=limits.NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f]*$")] = (
        ""
    )
    dirty: bool | None = None  # tracked files have changes; None if git took too long to say

    def __str__(self) -> str:
        branch = f" on {self.branch}" if self.branch else ""
        return f"{self.commit[:8]}{branch}{', dirty' if self.dirty else ''}"
