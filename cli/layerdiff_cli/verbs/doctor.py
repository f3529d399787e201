"""`layerdiff doctor`"""

import argparse
import sys

from layerdiff_cli import common
from layerdiff_cli.diagnosis import diagnose, diagnose_gpu
from layerdiff_core.render.terminal import wrapped


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Run it with the variables of the model's process. Exits 1 for a problem."
    parser.add_argument(
        "--python",
        default=sys.executable,
        metavar="PATH",
        help="the interpreter that runs the model (default: this one)",
    )
    parser.add_argument(
        "--gpu", action="store_true", help="instead, test recording on this GPU, in about a minute"
    )
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    findings = []
    for finding in (diagnose_gpu if args.gpu else diagnose)(args.python):
        findings.append(finding)
        if not args.json:
            lines = wrapped(
                finding.message, common.terminal_width(), f"{finding.level:<9}", " " * 9
            )
            common.write("\n".join(lines) + "\n")
    problems = sum(finding.level == "problem" for finding in findings)
    if args.json:
        common.emit_json({"items": [finding._asdict() for finding in findings]})
    elif not problems and not args.gpu:
        common.emit()
        common.emit_paragraph(
            "Nothing here stops recording. If a run is still missing, check that its process has "
            "these variables (sudo, docker, ssh and job schedulers drop them), that it is not "
            "started with python -S, and that its model has run a forward pass."
        )
    return int(bool(problems))
