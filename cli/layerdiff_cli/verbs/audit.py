"""`layerdiff audit RUN`."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from layerdiff_cli import common, reference_options, reports
from layerdiff_cli.progress import ProgressBar
from layerdiff_client.errors import (
    AuthenticationError,
    NotFoundError,
    ServerError,
    UnreachableError,
)
from layerdiff_core.config.typed_text import parse_share
from layerdiff_core.models.api import Run
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_core.notices import notify

if TYPE_CHECKING:
    from layerdiff.tools.audit.reference import Reference

_IDLE_SECONDS = 2.0
_COPIES_SECONDS = 30.0  # between two audits of a live run's copies


def configure(parser: argparse.ArgumentParser) -> None:
    share = common.above_zero(parse_share)
    parser.add_argument("run", metavar="RUN", help="a name or an id")
    parser.add_argument("--bitwise", action="store_true", help="copies must agree in every bit")
    parser.add_argument(
        "--reference",
        nargs="?",
        const="",
        metavar="MODEL",
        help="also replay requests on this checkpoint (default: the one that RUN served)",
    )
    parser.add_argument("--follow", action="store_true", help="keep going until the run ends")
    parser.add_argument(
        "--sample", type=share, default=1.0, metavar="SHARE", help="of the requests to replay"
    )
    parser.add_argument(
        "--share",
        type=share,
        default=0.25,
        metavar="SHARE",
        help="of the time that --follow may spend working (default: 25%%)",
    )
    reference_options.add_flags(parser)
    common.add_window(parser)
    reports.add_flags(parser)
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        chosen = client.run(args.run)
        window = {"since": args.since, "until": args.until}
        audit = partial(client.audit, chosen.id, bitwise=args.bitwise, **window)
        reference = None
        if args.reference is not None:
            from layerdiff.tools.audit.reference import Reference

            reference = Reference(client, chosen, reference_options.read(args), args)
        if args.follow:
            _follow(partial(client.run, chosen.id), audit, reference, args.share)
        elif reference:
            with ProgressBar("Replaying", transient=True) as progress:
                reference.check_all(progress)
        with ProgressBar("Auditing", transient=True) as progress:
            report = audit(progress=progress)
        options = CompareOptions(audit="bitwise" if args.bitwise else "copies")
        if reference:
            return reports.deliver(client, reference.joined(report), args, options, kind="audit")
        return reports.deliver(client, report, args, options)


def _follow(
    look_up: Callable[[], Run],
    audit: Callable[[], Report],
    reference: "Reference | None",
    share: float,
) -> None:
    told: set[str] = set()
    copies_due = 0.0
    while True:
        started, worked, found = time.monotonic(), False, []
        try:
            has_ended = look_up().state == "finished"
            if reference:
                worked, latest = reference.check_next()
                found += [latest] if latest else []
            if has_ended and not worked:
                return
            if started >= copies_due:
                found.append(audit())
                copies_due = time.monotonic() + _COPIES_SECONDS
        except (AuthenticationError, NotFoundError):
            raise  # a revoked token or a deleted run does not come back
        except (ServerError, UnreachableError) as error:  # it may be restarting
            notify(f"{error} The audit will try again.")
        for line in (line for report in found for line in _news(report, told)):
            notify(line)
        spent = time.monotonic() - started
        time.sleep(max(spent * (1 / share - 1), 0 if worked else _IDLE_SECONDS))


def _news(report: Report, told: set[str]) -> Iterator[str]:
    for finding in report.findings:
        if told.isdisjoint(finding.modules):
            yield f"Found: {finding.title}: {finding.explanation}"
        told.update(finding.modules)
