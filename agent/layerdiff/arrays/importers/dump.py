"""Another tool's dump as plain data. Each format's reader gives this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from layerdiff_core.errors import LayerdiffError
from layerdiff_core.records import ContextValue


class DumpError(LayerdiffError):
    """A folder that is not a dump, or a file in one that cannot be read."""


class Statistics(NamedTuple):
    """A tensor of which the tool kept only these numbers."""

    dtype: str
    shape: tuple[int, ...]
    min: float
    max: float
    mean: float | None  # integer tensors have no mean and no norm
    norm: float | None
    digest: str = ""  # the tool's own checksum of the values, if any


class Saved(NamedTuple):
    """A .pt file. It is read only when its turn comes, since a step can outgrow memory."""

    path: Path


Value = Statistics | Saved
Slots = dict[str, Value]


@dataclass(eq=False)
class Entry:
    """One call of a module or operator, or one dumped value."""

    name: str
    kind: Literal["module", "operator", "dump", "backward"]
    cls: str = ""
    inputs: Slots = field(default_factory=dict)
    outputs: Slots = field(default_factory=dict)
    context: dict[str, ContextValue] = field(default_factory=dict)
    per_token: bool = True  # False for a parameter's gradient
    children: list["Entry"] = field(default_factory=list)


@dataclass
class Forward:
    """One forward pass, with the backward pass that followed it."""

    entries: list[Entry] = field(default_factory=list)  # the outermost, in order
    # What tells its tokens: "ids", "positions", "mask", "lengths", "requests".
    batch: dict[str, Saved] = field(default_factory=dict)
    weights: Slots = field(default_factory=dict)
    causal: bool = True  # False where rows may depend on more than the tokens before them
    training: bool = False


class Step(NamedTuple):
    rank: int
    number: int  # counted from 0
    read: Callable[[], list[Forward]]


def damaged(path: Path, cause: str) -> DumpError:
    return DumpError(
        f"Cannot import {str(path)!r}: {cause}. Nothing was imported. "
        "Copy or dump the file again, then repeat the import."
    )


def checked_file(path: Path, root: Path) -> Path:
    """The path, once it is known to be an ordinary file inside the dump."""
    try:
        inside = path.resolve().is_relative_to(root.resolve())
        ordinary = inside and path.is_file()
    except (OSError, RuntimeError, ValueError) as error:
        raise damaged(path, f"its path cannot be followed ({error})") from None
    if not inside:
        raise DumpError(
            f"Cannot import {str(path)!r}: it leads outside the dump folder. Nothing was imported. "
            "Put the file itself in the folder."
        )
    if not ordinary:
        raise damaged(path, "it is missing, or not an ordinary file")
    return path
