"""`layerdiff regressions`"""

import argparse

from layerdiff_cli import common
from layerdiff_cli.verbs.runs import local_time
from layerdiff_core.models import api

_NAMED = 3  # culprits and checks of each run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 1 if a run regresses, or else 3 if one is pending or inconclusive or none was "
        "compared, and 0 if all passed. With --module, runs that regress elsewhere are left out."
    )
    common.add_window(parser, "runs that started")
    parser.add_argument("--tag", action="append", default=[], help="only runs with this tag")
    parser.add_argument("--module", metavar="RULES", help="only runs with such a culprit")
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        found = client.regressions(
            since=args.since, until=args.until, tags=args.tag, module=args.module
        )
    if args.json:
        common.emit_json(found)
    else:
        _show(found)
    if found.items:
        return 1
    return 3 if found.pending or found.inconclusive or not found.passed else 0


def _show(found: api.Regressions) -> None:
    for item in found.items:
        common.emit(f"{item.run} ({item.run_id[:8]}, {local_time(item.started_at)})")
        common.emit_paragraph(item.summary, indent=2)
        lines = [f"{each.module or '(root)'}: {each.explanation}" for each in item.culprits]
        lines += [f"{c.module} failed {c.check}: {c.message}" for c in item.failed_checks]
        for line in lines[:_NAMED]:
            common.emit_paragraph(line, indent=4)
        if len(lines) > _NAMED:
            common.emit(f"    and {len(lines) - _NAMED} more")
        common.emit()
    common.emit(
        f"Regressions: {found.total}. Passed: {found.passed}. Pending: {found.pending}. "
        f"Inconclusive: {found.inconclusive}."
    )
    if found.baseline:
        common.emit(f'The baseline is "{found.baseline.name}" ({found.baseline.id[:8]}).')
    else:
        common.emit("The project has no baseline. Set one with `layerdiff baseline set RUN`.")
