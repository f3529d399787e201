"""Delete old runs now, on LAYERDIFF_SERVER or in the local store."""

import argparse

from layerdiff_cli.common import add_json, emit, emit_json, emit_table
from layerdiff_cli.serving import add_retention, retention
from layerdiff_client.client import Client
from layerdiff_core.errors import LayerdiffError
from layerdiff_core.models.api import Pruned


def configure(parser: argparse.ArgumentParser) -> None:
    add_retention(parser)
    parser.add_argument(
        "--project", metavar="NAME", help="default: LAYERDIFF_PROJECT, or else all projects"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs and delete nothing")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    if (policy := retention(args)) is None:
        raise LayerdiffError("Say what to keep, with --max-age 30d, --max-size 50GB or both.")
    if args.project is not None and not args.project.strip():
        raise LayerdiffError("--project is empty. Name a project, or leave it out to prune all.")
    policy.dry_run = args.dry_run
    with Client(project=args.project) as client:
        pruned = client.rest.call(Pruned, "POST", "/prune", policy)
    if args.json:
        emit_json(pruned)
        return 0
    rows = [(r.name, r.project, r.id, "all") for r in pruned.runs]
    rows += [(r.name, r.project, r.id, "old frames") for r in pruned.trimmed]
    if rows:
        emit_table(("run", "project", "id", "what goes"), rows)
    trimmed = f"and the old frames of {len(pruned.trimmed)} " if pruned.trimmed else ""
    emit(
        f"{'Would delete' if args.dry_run else 'Deleted'} {len(pruned.runs)} of the runs {trimmed}"
        f"({pruned.bytes_freed / 1e6:,.1f} MB), leaving {pruned.bytes_kept / 1e6:,.1f} MB."
    )
    return 0
