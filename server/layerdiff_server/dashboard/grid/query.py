"""What the reader asked to see. The fields are the query parameters of the page's address."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

Window = Annotated[str, Field(pattern=r"^([0-9]{1,12}-[0-9]{1,12})?$")]  # "start-stop", half open


class GridQuery(BaseModel):
    metric: str = Field(default="", max_length=100)
    error: Literal["total", "added"] = "total"
    view: Literal["tokens", "types", "steps", "time"] = "tokens"

    fold: Literal["auto", "all", "none"] = "auto"
    flip: list[str] = []  # blocks folded the other way than `fold` says

    modules: str = Field(default="", max_length=1000)
    request: str | None = None
    phase: Literal["", "prefill", "decode"] = ""
    rank: int | None = Field(default=None, ge=0, lt=1 << 20)
    context: list[str] = []  # "key=value"

    x: Window = ""
    y: Window = ""
    width: int = Field(default=400, ge=1, le=2000)  # the most bins that the screen can show
    height: int = Field(default=300, ge=1, le=2000)


class CellQuery(GridQuery):
    """One bin of the heatmap that the other fields describe."""

    row: int = Field(ge=0, le=2000)
    column: int = Field(ge=0, le=2000)
