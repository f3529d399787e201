"""Writing a file that the user named."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from layerdiff_core.errors import LayerdiffError
from layerdiff_core.private_files import make_folders, open_private


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """The file is private. It appears whole or not at all, and an older one survives a failure."""
    target = Path(path)
    if target.is_dir():
        raise LayerdiffError(f"{target} is a folder. Name a file to write.")
    if target.exists() and not target.is_file():  # such as /dev/stdout
        with target.open("wb") as device:
            yield device
        return
    target = target.resolve()  # write through a symbolic link
    make_folders(target.parent)
    partial = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open_private(partial, "xb") as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
