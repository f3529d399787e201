"""`layerdiff import`"""

import argparse
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from layerdiff_cli import common
from layerdiff_cli.progress import ProgressBar
from layerdiff_client.client import Client, request_body
from layerdiff_client.errors import RefusedError
from layerdiff_core.errors import ConfigurationError, FrameError
from layerdiff_core.events import Loss, Unseen
from layerdiff_core.format import archive
from layerdiff_core.format.codec import encode_frame
from layerdiff_core.format.frame import RunInfo
from layerdiff_core.models import api
from layerdiff_core.render.numbers import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        metavar="PATH",
        help="a dump folder of SGLang or msprobe, an .npz or safetensors file, or an exported run",
    )
    parser.add_argument(
        "--run", metavar="NAME", help="default: the folder's name, or the exported run's"
    )
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    path: Path = args.path.expanduser()
    if not path.exists():
        raise ConfigurationError(f"There is nothing at {path}. Check the path.")
    notes: dict[str, None] = {}
    with common.open_client(args) as client:
        if path.is_dir() or path.suffix.lower() in (".npz", ".safetensors"):
            name = args.run or (path.resolve().name if path.is_dir() else path.stem)
            imported = _import_dump(client, path, name, notes)
        else:
            imported = _import_archive(client, path, args.run)
    if args.json:
        common.emit_json({"run": imported, "notes": list(notes)})
        return 0
    common.emit(
        f'Imported "{imported.name}" ({imported.id[:8]}) into project "{imported.project}": '
        f"{counted(imported.passes, 'pass')}."
    )
    for note in notes:
        common.emit_paragraph(note)
    return 0


def _import_dump(client: Client, folder: Path, name: str, notes: dict[str, None]) -> api.Run:
    from layerdiff.arrays.importers import import_frames

    info = request_body(RunInfo, id=uuid.uuid4().hex, name=name, started_at=time.time())
    # Reading a large dump takes minutes, so find a wrong address or token before that.
    client.rest.check_can_ingest()

    def encoded(progress: ProgressBar) -> Iterator[bytes]:
        for frame in import_frames(folder, info, progress):
            for event in frame.events:
                if isinstance(event, Unseen):
                    notes[f"{event.reason.rstrip('.')}. {event.fix}"] = None
                elif isinstance(event, Loss):
                    notes[f"Left out: {event.reason}"] = None
            yield encode_frame(frame)

    # Nothing is sent until every file has been read, so a damaged one leaves no partial run.
    with tempfile.TemporaryFile() as staged:
        with ProgressBar("Reading") as progress:
            staged.writelines(archive.write_archive(info, encoded(progress)))
        with ProgressBar("Storing", transient=True) as progress:
            return client.import_file(staged, None, progress)


def _import_archive(client: Client, path: Path, name: str | None) -> api.Run:
    with path.open("rb") as file:
        if file.read(len(archive.MAGIC)) != archive.MAGIC:
            raise ConfigurationError(
                f"{path} is not a file from `layerdiff export`. For another tool's dump, "
                "give its folder."
            )
        try:
            file.seek(0)
            for _ in archive.read_archive(file)[1]:  # a cut shows here, before a long upload
                pass
            with ProgressBar("Storing") as progress:
                return client.import_file(file, name, progress)
        except (FrameError, RefusedError) as error:
            raise ConfigurationError(f"{path} was not imported. {error}") from None
