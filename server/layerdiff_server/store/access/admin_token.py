"""The token that a server accepts as its admin's."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from layerdiff_core.config import settings
from layerdiff_core.private_files import open_private
from layerdiff_server.errors import UnavailableError


def admin_token(directory: Path) -> str:
    """LAYERDIFF_TOKEN, or else the one in the store's folder, made at the first start."""
    if token := settings.token():
        return token
    path = directory / settings.TOKEN_FILE
    try:
        _create(path)
    except OSError as error:
        raise UnavailableError(
            f"{path} cannot be written: {error.strerror}. Set LAYERDIFF_TOKEN instead."
        ) from None
    if token := settings.token():
        return token
    raise UnavailableError(f"{path} is empty or unreadable. Delete it, or set LAYERDIFF_TOKEN.")


def _create(path: Path) -> None:
    """Of two servers that start at once, one wins, and neither sees half a file."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".token") as file:  # mode 0600
        file.write(f"ld_{secrets.token_urlsafe(32)}\n")
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            try:
                os.link(file.name, path)
            except (PermissionError, NotImplementedError):  # a file system with no hard links
                with open_private(path, "xb") as copy:
                    copy.write(Path(file.name).read_bytes())
