"""`layerdiff export`"""

import argparse
import re
from pathlib import Path

from layerdiff_cli import common
from layerdiff_core.config.typed_text import parse_size
from layerdiff_core.format.archive import SUFFIX
from layerdiff_core.notices import notify


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`layerdiff compare` and `layerdiff import` take the file."
    parser.add_argument("run", metavar="RUN", help="a name or an id")
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help=f"default: NAME-ID{SUFFIX}"
    )
    parser.add_argument(
        "--max-size",
        type=common.argument(parse_size),
        metavar="SIZE",
        help="keep the rows of as many tokens as fit, such as 1MB",
    )
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        chosen = client.run(args.run)
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{chosen.name}-{chosen.id[:8]}").lstrip("-")
        path = args.output or Path(stem + SUFFIX)
        counts = client.export(chosen.id, path, max_size=args.max_size)
    kept = ""
    if counts:
        kept = (
            f" It kept every module for {counts[0]:,} of {counts[1]:,} tokens, and the "
            "log-probabilities of all. A fault that touches only the others may not show, "
            "and names no module."
        )
    notify(f'Wrote "{chosen.name}" to {path}.{kept}')  # standard output may be the file
    return 0
