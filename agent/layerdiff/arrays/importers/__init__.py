"""Reads dumps and files of arrays as runs. docs/importing.md describes the formats.

A dump goes: a format's reader → `dump` → `token_names` → `forwards` → `frames`.
"""

import uuid
from collections.abc import Callable, Iterator
from functools import partial
from os import PathLike
from pathlib import Path

from layerdiff.arrays.importers import msprobe, sglang
from layerdiff.arrays.importers.array_files import SUFFIXES, array_frames
from layerdiff.arrays.importers.dump import DumpError, Step
from layerdiff.arrays.importers.frames import rank_frames
from layerdiff.capture.trace.allowance import Allowance
from layerdiff_core.config import settings
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo

__all__ = ["DumpError", "import_frames"]

_RANK_LIMIT = 1 << 20


def import_frames(
    path: str | PathLike[str], run: RunInfo, progress: Callable[[float], None] | None = None
) -> Iterator[Frame]:
    """The dump's frames, one stream a rank. `progress` is called with a fraction from 0 to 1.

    A damaged file raises `DumpError` when its turn comes, so store nothing before the end.
    """
    folder = Path(path).expanduser().absolute()
    if folder.suffix.lower() in SUFFIXES and folder.is_file():
        yield from array_frames(folder, run)
    else:
        yield from _frames(folder, run, progress)


def _frames(
    folder: Path, run: RunInfo, progress: Callable[[float], None] | None
) -> Iterator[Frame]:
    steps = _detect(folder)
    ranks = sorted({step.rank for step in steps})
    if ranks[-1] >= _RANK_LIMIT:
        raise DumpError(f"{str(folder)!r} has a rank {ranks[-1]}. Correct that file's name.")
    whole_bytes = settings.size("FULL_BYTES")

    def report(before: int, done: float) -> None:
        if progress:
            progress((before + done) / len(steps))

    done, has_passes = 0, False
    for rank in ranks:
        own = [step for step in steps if step.rank == rank]
        stream = StreamInfo(id=uuid.uuid4().hex, rank=rank, world_size=ranks[-1] + 1)
        budget = Allowance(whole_bytes // len(ranks))
        try:
            for frame in rank_frames(run, stream, own, budget, partial(report, done)):
                has_passes |= bool(frame.passes)
                yield frame
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise DumpError(
                f"{str(folder)!r} holds .pt files, and reading them needs torch. "
                "Install it with `pip install torch`."
            ) from None
        done += len(own)
    if not has_passes:
        raise DumpError(
            f"{str(folder)!r} is a dump with no tensors in it. Check the tool's filters, and "
            "that it was stopped before the process ended."
        )
    report(done, 0)


def _detect(folder: Path) -> list[Step]:
    try:
        if not folder.is_dir():
            raise DumpError(
                f"{str(folder)!r} is not a folder. Give the folder that holds the dump."
            )
        if steps := msprobe.find_steps(folder) or sglang.find_steps(folder):
            return steps
        inner = [each.name for each in sorted(folder.iterdir()) if _looks_like_dump(each)]
    except OSError as error:
        raise DumpError(f"Cannot list {str(folder)!r}: {error.strerror}.") from None
    fix = "Expected SGLang's ...___name=X___....pt files, or msprobe's step0/rank0/dump.json."
    if inner:
        fix = f"Import one of the dumps inside it: {', '.join(map(repr, inner[:10]))}."
    raise DumpError(f"{str(folder)!r} is not a dump of SGLang or msprobe. {fix}")


def _looks_like_dump(path: Path) -> bool:
    return any(any(path.glob(pattern)) for pattern in ("*name=*.pt", "step*/*/d*.json"))
