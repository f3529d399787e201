"""`layerdiff isolate`."""

import argparse
import subprocess
from functools import partial
from pathlib import Path

from layerdiff.tools.isolation.task import TASK_VARIABLE, IsolationError, Task, reproducer_folder
from layerdiff_cli import common, compare_options, reports
from layerdiff_core.config.settings import child_environment
from layerdiff_core.models.report import CompareOptions
from layerdiff_core.notices import notify

_SHOWN_LINES = 15
# Compiled code has no boundaries to graft at.
_EAGER = {"TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1"}


def configure(parser: argparse.ArgumentParser) -> None:
    for side in ("baseline", "candidate"):
        parser.add_argument(
            f"--{side}-command", required=True, metavar="CMD", help=f"runs the {side}, in a shell"
        )
    parser.add_argument(
        "--expect",
        type=str.lower,
        choices=["quantization"],
        help="accept the error that the weights' format explains",
    )
    parser.add_argument("--name", default="isolate", help="begins the stored runs' names")
    parser.add_argument(
        "--reproducers", type=Path, metavar="FOLDER", help="default: reproducers in LAYERDIFF_DIR"
    )
    compare_options.add_flags(parser)
    reports.add_flags(parser)
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    from layerdiff.tools.isolation.driver import Request, run_isolation

    options = compare_options.laid_over(CompareOptions(), args)
    request = Request(
        partial(_launch, "baseline", args.baseline_command),
        partial(_launch, "candidate", args.candidate_command),
        args.expect,
        options,
        args.name,
        reproducer_folder(args.reproducers),
        progress=lambda stage: notify(f"{stage}."),
    )
    with common.open_client(args) as client:
        client.rest.check_can_ingest()  # before the long work
        return reports.deliver(client, run_isolation(request, client), args, options)


def _launch(side: str, command: str, task: Task, variables: dict[str, str | None]) -> None:
    path, log = task.own_folder / "task", task.own_folder / "output"
    path.write_text(task.model_dump_json())
    own = variables | _EAGER | {"LAYERDIFF_ENABLE": "1", TASK_VARIABLE: str(path)}
    with log.open("wb") as output:
        code = subprocess.call(
            command,
            shell=True,
            env=child_environment(own),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    if code:
        for line in log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:]:
            notify(f"  {line}")
        raise IsolationError(f"The {side}'s command failed with exit code {code}: {command}")
