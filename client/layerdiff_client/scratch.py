"""A store of one's own, so that comparing files leaves nothing in the user's."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerdiff_client.client import Client
from layerdiff_client.errors import RefusedError
from layerdiff_client.rest import Rest
from layerdiff_core.errors import ConfigurationError
from layerdiff_core.format import archive


class Scratch(Client):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rest = Rest(project="default", store=folder)

    def take_file(self, path: Path) -> str:
        """Return the run's id."""
        if not path.is_file():
            raise ConfigurationError(f"There is no file {path}. Make one with `layerdiff export`.")
        try:
            return self.import_run(path).id
        except RefusedError as error:
            raise ConfigurationError(f"{path} cannot be read. {error}") from None

    def take_run(self, source: Client, run: str) -> str:
        path = self.folder / f"copy{archive.SUFFIX}"
        source.export(run, path)
        return self.take_file(path)


@contextmanager
def scratch_store() -> Iterator[Scratch]:
    with (
        tempfile.TemporaryDirectory(prefix="layerdiff-") as folder,
        (store := Scratch(Path(folder))),
    ):
        yield store


def is_exported_file(text: str) -> bool:
    """As opposed to a run's name, even one that some other file shares."""
    path = Path(text).expanduser()
    if path.suffix.lower() == archive.SUFFIX or not path.is_file():
        return path.suffix.lower() == archive.SUFFIX
    with path.open("rb") as file:
        return file.read(len(archive.MAGIC)) == archive.MAGIC
