"""Files and folders that only their owner can read. What layerdiff writes can reveal prompts."""

import os
from pathlib import Path
from typing import IO, Literal


def make_folders(folder: Path) -> None:
    """Create it and its missing parents. A folder that is there keeps its mode."""
    if not folder.parent.exists() and folder.parent != folder:
        make_folders(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def open_private(path: str | Path, mode: Literal["wb", "xb", "ab"]) -> IO[bytes]:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))
