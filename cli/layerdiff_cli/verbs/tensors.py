"""`layerdiff tensors`"""

import argparse
import re
from pathlib import Path

from layerdiff_cli import common
from layerdiff_cli.progress import ProgressBar
from layerdiff_client.errors import NotFoundError
from layerdiff_client.files import replacing
from layerdiff_core.config.steps import Steps
from layerdiff_core.models import api
from layerdiff_core.render.numbers import counted

_INDEX = "index.json"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("list", "download"))
    parser.add_argument("run", metavar="RUN", help="a name or an id")
    parser.add_argument("--module", metavar="RULES", help="only these modules")
    parser.add_argument("--steps", type=common.argument(Steps.parse), help="only these steps")
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        metavar="FOLDER",
        help="where downloads go (default: tensors-ID)",
    )
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        chosen = client.run(args.run)
        tensors = client.tensors(chosen.id, module=args.module)
        tensors = [each for each in tensors if args.steps is None or each.step in args.steps]
        none = (
            f'"{chosen.name}" has no such whole tensors. Record the run with LAYERDIFF_FULL set '
            "to the modules that you want."
        )
        if args.action == "list":
            _list(tensors, none, args.json)
            return 0
        if not tensors:
            raise NotFoundError(none, 404)
        folder = args.output or Path(f"tensors-{_safe(chosen.id[:8])}")
        files = _file_names(tensors)
        with ProgressBar("Downloading", transient=True) as progress:
            for done, (name, tensor) in enumerate(files.items()):
                progress(done / len(files))
                client.download_tensor(chosen.id, tensor.id, folder / name)
    with replacing(folder / _INDEX) as index:
        index.write(common.to_json(files).encode())
    if args.json:
        common.emit_json(files)
    else:
        common.emit(f"Wrote {counted(len(files), 'tensor')} to {folder}. {_INDEX} describes them.")
    return 0


def _list(tensors: list[api.WholeTensor], none: str, as_json: bool) -> None:
    if as_json:
        common.emit_json({"items": tensors})
    elif tensors:
        fields = ["module", "direction", "slot", "step", "rank", "dtype", "shape"]
        common.emit_table(fields, [[getattr(each, name) for name in fields] for each in tensors])
    else:
        common.emit_paragraph(none)


def _file_names(tensors: list[api.WholeTensor]) -> dict[str, api.WholeTensor]:
    files: dict[str, api.WholeTensor] = {}
    seen: dict[str, int] = {}  # in lower case, for file systems that ignore it
    for each in tensors:
        slot = f"{each.direction}.{_safe(each.slot)[:40]}"
        stem = f"step{each.step}-rank{each.rank}-{_safe(each.module)[-150:] or 'root'}-{slot}"
        repeat = seen[stem.lower()] = seen.get(stem.lower(), 0) + 1
        files[f"{stem}{f'~{repeat}' if repeat > 1 else ''}.safetensors"] = each
    return files


def _safe(name: str) -> str:
    """Names come from the user's model, and must not leave the folder."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)
