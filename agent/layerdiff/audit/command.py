"""`layerdiff audit RUN`."""

import argparse
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from layerdiff.replay.command import add_reference_flags
from layerdiff_client.cli import common, reports
from layerdiff_client.cli.progress import ProgressBar
from layerdiff_client.client import Client
from layerdiff_client.errors import ServerError, UnreachableError
from layerdiff_core.notices import notify
from layerdiff_core.report import CompareOptions, Report
from layerdiff_core.typed_text import SettingError, parse_share

if TYPE_CHECKING:
    from layerdiff.audit.reference import Reference

_IDLE_SECONDS = 2.0
_COPIES_SECONDS = 30.0  # between two audits of a live run's copies


def configure(parser: argparse.ArgumentParser) -> None:
    share = common.argument(_positive_share)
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
    add_reference_flags(parser)
    common.add_window(parser)
    reports.add_flags(parser)
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        chosen = client.run(args.run)
        reference = None
        if args.reference is not None:
            from layerdiff.audit.reference import Reference

            reference = Reference(client, chosen, args)
        if args.follow:
            _follow(client, chosen.id, reference, args)
        elif reference:
            with ProgressBar("Replaying", transient=True) as progress:
                reference.check_all(progress)
        with ProgressBar("Auditing", transient=True) as progress:
            report = client.audit(
                chosen.id,
                bitwise=args.bitwise,
                since=args.since,
                until=args.until,
                progress=progress,
            )
        options = CompareOptions(audit="bitwise" if args.bitwise else "copies")
        return reports.deliver(
            client, reference.joined(report) if reference else report, args, options
        )


def _follow(
    client: Client, run_id: str, reference: "Reference | None", args: argparse.Namespace
) -> None:
    told: set[str] = set()
    copies_due = 0.0
    while True:
        started, worked, found = time.monotonic(), False, []
        try:
            has_ended = client.run(run_id).state == "finished"
            if reference:
                worked, latest = reference.check_next()
                found += [latest] if latest else []
            if has_ended and not worked:
                return
            if started >= copies_due:
                found.append(client.audit(run_id, since=args.since, until=args.until))
                copies_due = time.monotonic() + _COPIES_SECONDS
        except (ServerError, UnreachableError) as error:  # it may be restarting
            notify(f"{error} The audit will try again.")
        for line in (line for report in found for line in _news(report, told)):
            notify(line)
        spent = time.monotonic() - started
        time.sleep(max(spent * (1 / args.share - 1), 0 if worked else _IDLE_SECONDS))


def _news(report: Report, told: set[str]) -> Iterator[str]:
    for finding in report.findings:
        if told.isdisjoint(finding.modules):
            yield f"Found: {finding.title}: {finding.explanation}"
        told.update(finding.modules)


def _positive_share(text: str) -> float:
    if share := parse_share(text):
        return share
    raise SettingError("Write a share above 0, such as 0.1 or 10%.")
