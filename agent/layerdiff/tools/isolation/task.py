"""What one run of a side is asked to do, and what it answers. Both travel as JSON files."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from layerdiff_core.config import settings
from layerdiff_core.errors import LayerdiffError

TASK_VARIABLE = settings.INTERNAL_PREFIX + "ISOLATE"
BASELINE, GRAFTED = "baseline", "grafted"  # the runs whose banks others read
WEIGHTS = "weights"  # the run that saves the baseline's weights for repairs
STEP_PRODUCT = "steps"  # in a bank: a quantized layer's input times the steps of its weights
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


class Repair(BaseModel):
    """One of a culprit's weights or settings, to be given the baseline's value."""

    culprit: str
    root: str
    module: str
    kind: Literal["weights", "attribute", "config"]
    name: str
    value: JsonValue  # for a weight, the baseline's root and path as ROOT|PATH
    ours: JsonValue = None


class Prediction(BaseModel):
    """What a module's formats explain."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: str
    squared_error: float = 0.0
    with_dtype: float = 0.0  # the same, with the rounding of the tensors' own dtype
    worst_row: float = 0.0  # the largest ratio of a row's error to that prediction
    bits_used: int | None = None  # see `RoundingModel`


class Task(BaseModel):
    name: str
    mode: Literal["keep", "watch", "graft", "harm", "prove", "restore", "weights", "repair"]
    folder: Path  # holds a folder for each task's name
    grafts: dict[str, Graft] = {}
    culprits: dict[str, int] = {}  # each with the name of its worst token
    reproducers: Path | None = None
    sequences: list[list[int]] = []  # to score harm on
    choices: list[str] = []  # the modules that could be, or are, kept in high precision
    reads_formats: bool = False
    is_causal: bool = False  # the baseline is, which an ONNX graph with no cache does not show
    repairs: list[Repair] = []

    @property
    def own_folder(self) -> Path:
        return self.folder / self.name


class Answer(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    tokens: set[int] = set()  # the names of those that were kept
    tokens_left_out: int = 0
    # By site: the squared error, the baseline's squared size, and the worst row's name and error.
    errors: dict[str, tuple[float, float, int, float]] = {}
    predicted: dict[str, Prediction] = {}  # by module
    changes: dict[str, dict[str, tuple[str, str]]] = {}  # by module and weight: pattern and words
    harm: dict[str, float] = {}
    restored: list[str] = []
    reproducers: dict[str, Path] = {}
    problems: set[str] = set()
    merged_layers: set[str] = set()  # modules of an ONNX graph that hold several quantized layers

    def join(self, other: "Answer") -> None:
        """Take in another process's answer."""
        for name in ("tokens", "errors", "predicted", "harm", "reproducers", "changes", "problems"):
            getattr(self, name).update(getattr(other, name))
        self.merged_layers |= other.merged_layers
        self.tokens_left_out += other.tokens_left_out
        self.restored += other.restored


def reproducer_folder(chosen: str | os.PathLike[str] | None) -> Path | None:
    """A reproducer holds whole tensors, so under a privacy key it needs a folder to be named."""
    if not chosen and settings.given("PRIVACY_KEY"):
        return None
    return Path(chosen or settings.store_dir() / "reproducers").absolute()
