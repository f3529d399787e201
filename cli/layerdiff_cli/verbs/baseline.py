"""`layerdiff baseline`"""

import argparse

from layerdiff_cli import common
from layerdiff_core.errors import ConfigurationError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("set", "show", "clear"), default="show")
    parser.add_argument("run", nargs="?", metavar="RUN", help="for set: a name or an id")
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if (args.action == "set") != (args.run is not None):
        raise ConfigurationError("Write `layerdiff baseline set RUN`, or `show` or `clear` alone.")
    with common.open_client(args) as client:
        chosen = client.baseline() if args.action == "show" else client.set_baseline(args.run)
    if args.json:
        common.emit_json({"run": chosen})
    elif chosen:
        common.emit(f'The baseline of project "{chosen.project}" is "{chosen.name}" ({chosen.id}).')
    else:
        common.emit("The project has no baseline. Set one with `layerdiff baseline set RUN`.")
    return 0
