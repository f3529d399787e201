"""`layerdiff delete`"""

import argparse

from layerdiff_cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A name means its newest run. A baseline or a noise run is never deleted."
    parser.add_argument("runs", nargs="+", metavar="RUN", help="names or ids")
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        # Look all up first: one misspelt name deletes nothing, and a repeated one only its newest.
        chosen = {each.id: each for each in map(client.run, args.runs)}
        for each in chosen.values():
            client.delete(each.id)
            common.emit(f'Deleted "{each.name}" ({each.id[:8]}).')
    return 0
