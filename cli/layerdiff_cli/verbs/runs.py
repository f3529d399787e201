"""`layerdiff runs`"""

import argparse
from datetime import datetime

from layerdiff_cli import common
from layerdiff_client.client import Client
from layerdiff_core.config.typed_text import format_size, parse_integer
from layerdiff_core.models import api

_SHOWN = 50


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--search", metavar="TEXT", help="only runs whose name, model or tag contains TEXT"
    )
    parser.add_argument("--tag", action="append", default=[], help="only runs with this tag")
    parser.add_argument(
        "--limit",
        type=common.argument(parse_integer),
        metavar="N",
        help=f"the newest N runs (default: {_SHOWN}, or all with --json)",
    )
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        if args.json:
            runs = client.runs(search=args.search, tags=args.tag, limit=args.limit)
            common.emit_json({"items": runs})
            return 0
        limit = _SHOWN if args.limit is None else args.limit
        runs = client.runs(search=args.search, tags=args.tag, limit=limit + 1)
        if not runs:
            filtered = args.search or args.tag
            common.emit_paragraph("No run matches." if filtered else _why_empty(client))
            return 0
    header = [
        "name",
        "id",
        "started",
        "state",
        "model",
        "tokens",
        "size",
        "verdict",
        "commit",
        "tags",
    ]
    common.emit_table(header, [_row(each) for each in runs[:limit]])
    if len(runs) > limit:
        common.emit(f"These are the newest {limit}. Raise --limit for more.")
    return 0


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M")


def _row(run: api.Run) -> list[str]:
    verdict = (run.standing or "").replace("_", " ")
    if run.pending:
        verdict = f"{verdict} (pending)" if verdict else "pending"
    if run.is_baseline:
        verdict = "baseline"
    if run.failed_gates:
        verdict = f"{verdict}, beyond {' '.join(run.failed_gates)}"
    if run.failed_checks:
        verdict = f"{verdict}, failed checks".removeprefix(", ")
    return [
        run.name,
        run.id[:8],
        local_time(run.started_at),
        run.state,
        run.model,
        f"{run.tokens:,}",
        format_size(run.bytes),
        verdict or "-",
        str(run.git or ""),
        ",".join(run.tags),
    ]


def _why_empty(client: Client) -> str:
    place = client.rest.server or "the local store"
    others = [
        each.name for each in client.rest.items(api.Page[api.Project], "/projects") if each.runs
    ]
    if others:
        return f"No runs in this project of {place}. With --project: {', '.join(others[:20])}."
    return (
        f"No runs in {place}. Record one with `LAYERDIFF_ENABLE=1 python your_script.py`, "
        "or ask `layerdiff doctor` why nothing was recorded."
    )
