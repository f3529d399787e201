"""`layerdiff health`"""

import argparse

from layerdiff_cli import common
from layerdiff_cli.reports import EXIT_CODES
from layerdiff_client.client import window_query
from layerdiff_client.rest import run_path
from layerdiff_core.models import api
from layerdiff_core.render.numbers import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Needs no baseline. Exits 1 if there is an error, a pass that raised or a failed check, "
        "and 3 if nothing was recorded or some of it was lost."
    )
    parser.add_argument("run", metavar="RUN", help="a name or an id")
    common.add_window(parser)
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        chosen = client.run(args.run)
        window = {"since": args.since, "until": args.until}
        findings = client.health(chosen.id, **window)
        path, times = f"{run_path(chosen.id)}/health", window_query(args.since, args.until)
        judged = client.rest.call(api.Health, "GET", path, limit=1, **times)
        checks = client.checks(chosen.id, status="failed", **window)
        checks += client.checks(chosen.id, status="error", **window)
    if args.json:
        decision = {"verdict": judged.verdict, "reasons": judged.reasons}
        common.emit_json({"items": findings, "failed_checks": checks} | decision)
    else:
        for finding in findings:
            common.emit(f"{finding.severity}: {finding.module or '(root)'}")
            common.emit_paragraph(finding.message, indent=4)
        for check in checks:
            place = f"{check.module or '(root)'} {check.op}".strip()
            common.emit(f"{check.check} {check.status}: {place}, {counted(check.calls, 'call')}")
            common.emit_paragraph(check.message, indent=4)
        for reason in judged.reasons:
            if reason.kind in ("doubt", "no_data") or reason.code == "raised":
                common.emit_paragraph(reason.message)
        scope = counted(chosen.passes, "recorded pass")
        common.emit(
            f'"{chosen.name}" has {counted(len(findings) + len(checks), "finding")} in '
            f"{'that time' if args.since or args.until else scope}."
        )
    return EXIT_CODES[judged.verdict]
