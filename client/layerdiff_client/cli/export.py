"""`layerdiff export`"""

import argparse
import re
from pathlib import Path

from layerdiff_client.cli import common
from layerdiff_core.archive import SUFFIX
from layerdiff_core.notices import notify


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Read the file elsewhere with `layerdiff import FILE`."
    parser.add_argument("run", metavar="RUN", help="a name or an id")
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help=f"default: NAME-ID{SUFFIX}"
    )
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        chosen = client.run(args.run)
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{chosen.name}-{chosen.id[:8]}").lstrip("-")
        path = args.output or Path(stem + SUFFIX)
        client.export(chosen.id, path)
    notify(f'Wrote "{chosen.name}" to {path}.')  # standard output may be the file
    return 0
