"""What one run of a side is asked to do, and what it answers. Both travel as JSON files."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from layerdiff_core import settings
from layerdiff_core.errors import LayerdiffError

TASK_VARIABLE = settings.INTERNAL_PREFIX + "ISOLATE"
BASELINE, GRAFTED = "baseline", "grafted"  # the runs whose banks others read
LOGITS, RESULT = "logits", "result"  # in a bank: the model's output


class IsolationError(LayerdiffError):
    """The two sides cannot be isolated."""


class Graft(BaseModel):
    """How one of the candidate's sites is formed from the baseline's."""

    owner: str  # the module whose own code made it
    baseline: list[str]  # site keys: side by side, or added up
    adds: bool = False
    start: int = 0  # its first column, where it is a part of the baseline's
    width: int
    plus: str | None = None  # the candidate's site that is added to it
    modules: list[str] = []  # the baseline's paths, if it is their main output


class Task(BaseModel):
    name: str
    mode: Literal["keep", "watch", "graft", "harm", "prove", "restore"]
    folder: Path  # holds a folder for each task's name
    grafts: dict[str, Graft] = {}
    culprits: dict[str, int] = {}  # each with the name of its worst token
    reproducers: Path | None = None
    sequences: list[list[int]] = []  # to score harm on
    choices: list[str] = []  # the modules that could be, or are, kept in high precision
    reads_formats: bool = False

    @property
    def own_folder(self) -> Path:
        return self.folder / self.name


class Answer(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    tokens: set[int] = set()  # the names of those that were kept
    tokens_left_out: int = 0
    # By site: the squared error, the baseline's squared size, and the worst row's name and error.
    errors: dict[str, tuple[float, float, int, float]] = {}
    # By module: the squared error that its format predicts, and its worst row's error over that.
    predicted: dict[str, tuple[float, float]] = {}
    harm: dict[str, float] = {}
    restored: list[str] = []
    reproducers: dict[str, Path] = {}
    problems: set[str] = set()

    def join(self, other: "Answer") -> None:
        """Take in another process's answer."""
        for name in ("tokens", "errors", "predicted", "harm", "reproducers", "problems"):
            getattr(self, name).update(getattr(other, name))
        self.tokens_left_out += other.tokens_left_out
        self.restored += other.restored
