"""Frames waiting on disk. Every `store` here is the local store's folder, LAYERDIFF_DIR.

    spool/<run id>/<stream id>-<seq>.ldf     waiting to be sent or taken into the local store
    refused/<run id>/<stream id>-<seq>.ldf   set aside, with the reason in a .txt beside it
    control/<run id>.json                    live control of a run that has no server

Many processes share these folders with no lock, so any file may vanish at any moment.
"""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from layerdiff_core.private_files import make_folders, open_private

REFUSED_BYTES = 512 << 20  # the newest are kept
_ABANDONED_SECONDS = 3600

_RUN_FOLDER = re.compile(r"[0-9a-f]{32}")
_FRAME_FILE = re.compile(r"[0-9a-f]{32}-(\d{1,10})\.ldf")


def frame_path(store: Path, run_id: str, stream_id: str, seq: int) -> Path:
    return store / "spool" / run_id / f"{stream_id}-{seq:08d}.ldf"


def control_path(store: Path, run_id: str) -> Path:
    return store / "control" / f"{run_id}.json"


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Readers see all of the file or none. It survives a kill, but is not synced to the disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with _create(partial) as file:
            file.write(data)
        os.replace(partial, path)
    except OSError:
        remove(partial)
        raise


def spooled_frames(store: Path) -> Iterator[Path]:
    """The waiting frames, run by run, each stream in order."""
    return _frames_under(store / "spool")


def refused_frames(store: Path) -> Iterator[Path]:
    return _frames_under(store / "refused")


def spooled_bytes(store: Path) -> int:
    return sum(_size(entry) for run in _run_folders(store / "spool") for entry in _entries(run))


def remove(path: Path) -> None:
    """Delete a frame that is safe elsewhere."""
    with contextlib.suppress(OSError):
        path.unlink()


def set_aside(path: Path, reason: str) -> None:
    """Move a frame that was refused out of the way of the others."""
    store = path.parents[2]
    target = store / "refused" / path.parent.name / path.name
    with contextlib.suppress(OSError):
        make_folders(target.parent)
        os.replace(path, target)
        write_atomically(target.with_suffix(".txt"), f"{reason}\n".encode(errors="replace"))
        _trim_refused(store)


def refusal_reason(path: Path) -> str:
    try:
        return path.with_suffix(".txt").read_text("utf-8", errors="replace").strip()
    except OSError:
        return "unknown"


def tidy(store: Path) -> None:
    """Remove empty run folders, and partial files that a killed process left long ago."""
    for run in _run_folders(store / "spool"):
        with contextlib.suppress(OSError):
            for entry in _entries(run):
                stale = time.time() - _ABANDONED_SECONDS
                if entry.name.endswith(".part") and entry.stat().st_mtime < stale:
                    remove(Path(entry.path))
            run.rmdir()


def _create(path: Path) -> IO[bytes]:
    for _ in range(3):  # `tidy` may remove the folder while it is empty
        try:
            return open_private(path, "xb")
        except FileNotFoundError:
            make_folders(path.parent)
    return open_private(path, "xb")


def _frames_under(folder: Path) -> Iterator[Path]:
    for run in _run_folders(folder):
        names = (_FRAME_FILE.fullmatch(entry.name) for entry in _entries(run))
        for _, name in sorted((int(match[1]), match[0]) for match in names if match):
            yield run / name


def _run_folders(folder: Path) -> list[Path]:
    return sorted(Path(e.path) for e in _entries(folder) if _RUN_FOLDER.fullmatch(e.name))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except OSError:
        return 0


def _trim_refused(store: Path) -> None:
    newest_first = sorted(
        ((path.stat(), path) for path in refused_frames(store)), key=lambda pair: -pair[0].st_mtime
    )
    kept = 0
    for status, path in newest_first:
        kept += max(status.st_size, REFUSED_BYTES // 1000)  # so at most 1,000 files, however small
        if kept > REFUSED_BYTES:
            remove(path)
            remove(path.with_suffix(".txt"))
