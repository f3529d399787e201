"""`layerdiff health`"""

import argparse

from layerdiff_client.cli import common
from layerdiff_core.render.numbers import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Needs no baseline. Exits 1 if there is an error or a failed check."
    parser.add_argument("run", metavar="RUN", help="a name or an id")
    common.add_window(parser)
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        chosen = client.run(args.run)
        window = {"since": args.since, "until": args.until}
        findings = client.health(chosen.id, **window)
        checks = client.checks(chosen.id, status="failed", **window)
        checks += client.checks(chosen.id, status="error", **window)
    if args.json:
        common.emit_json({"items": findings, "failed_checks": checks})
    else:
        for finding in findings:
            common.emit(f"{finding.severity}: {finding.module or '(root)'}")
            common.emit_paragraph(finding.message, indent=4)
        for check in checks:
            place = f"{check.module or '(root)'} {check.op}".strip()
            common.emit(f"{check.check} {check.status}: {place}, {counted(check.calls, 'call')}")
            common.emit_paragraph(check.message, indent=4)
        scope = counted(chosen.passes, "recorded pass")
        common.emit(
            f'"{chosen.name}" has {counted(len(findings) + len(checks), "finding")} in '
            f"{'that time' if args.since or args.until else scope}."
        )
    return int(bool(checks) or any(finding.severity == "error" for finding in findings))
