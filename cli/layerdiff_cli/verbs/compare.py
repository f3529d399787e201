"""`layerdiff compare`"""

import argparse
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from layerdiff_cli import common, compare_options, reports
from layerdiff_cli.progress import ProgressBar
from layerdiff_client.client import Client
from layerdiff_client.files import replacing
from layerdiff_client.scratch import Scratch, is_exported_file, scratch_store
from layerdiff_core.config import settings
from layerdiff_core.errors import ConfigurationError
from layerdiff_core.format import spool
from layerdiff_core.models import api
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_core.notices import notify


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "layerdiff compare [BASELINE] CANDIDATE [options]"
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="names, ids or exported files; with one, it is compared with the project's baseline",
    )
    parser.add_argument(
        "--noise", metavar="RUN", help="a known-good run that sets the noise floor; '' for none"
    )
    compare_options.add_flags(parser)
    common.add_window(parser, "the candidate's passes")
    reports.add_flags(parser)
    parser.add_argument(
        "--save-map", type=Path, metavar="FILE", help="write the inferred map, for --map"
    )
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    if len(args.runs) > 2:
        raise ConfigurationError("Name two runs: `layerdiff compare BASELINE CANDIDATE`.")
    baseline, candidate = args.runs[0] if len(args.runs) == 2 else None, args.runs[-1]
    given = [baseline, candidate, args.noise]
    files = [bool(text and is_exported_file(text)) for text in given]
    with ExitStack() as opened:
        has_run = any(text and not is_file for text, is_file in zip(given, files, strict=True))
        needs_store = has_run or baseline is None
        client = opened.enter_context(common.open_client(args)) if needs_store else None
        options = None
        if any(files) or compare_options.are_given(args):
            stored = CompareOptions()
            if client:
                stored = client.project_options(None if files[1] else client.run(candidate).project)
            options = compare_options.laid_over(stored, args)
        # A stored run's comparison with a file is made in a scratch store, and saved on the run.
        home = client if any(files) and not files[1] else None
        if any(files):
            scratch = opened.enter_context(scratch_store())
            given, client = _gathered(scratch, client, given), scratch
        assert client is not None and given[1] is not None
        with ProgressBar("Comparing", transient=True) as progress:
            report = client.compare(
                given[0],
                given[1],
                noise=given[2],
                options=options,
                since=args.since,
                until=args.until,
                progress=progress,
            )
        _warn_of_unsent_frames(report, streams=bool(client.rest.server))
        if args.save_map:
            with replacing(args.save_map) as file:
                named = options.module_map if options else {}
                file.write(common.to_json(named | report.inferred_map).encode())
        kind: api.ReportKind | None = "comparison" if home else None
        return reports.deliver(client, report, args, options, kind=kind, home=home)


def _gathered(scratch: Scratch, client: Client | None, given: list[str | None]) -> list[str | None]:
    """The ids of the runs and files, once they are all in the scratch store."""
    if client and given[0] is None and (baseline := client.baseline()):
        given = [baseline.id, *given[1:]]

    def taken(text: str) -> str:
        if client is None or is_exported_file(text):
            return scratch.take_file(Path(text).expanduser())
        return scratch.take_run(client, text)

    return [text and taken(text) for text in given]


def _warn_of_unsent_frames(report: Report, *, streams: bool) -> None:
    """The server cannot know that the end of a run is still on this machine."""
    store = settings.store_dir()
    unsent = chain(spool.spooled_frames(store), spool.refused_frames(store) if streams else ())
    waiting = {path.parent.name for path in unsent}
    for each in (report.baseline, report.candidate, report.noise):
        if each and each.id in waiting:
            upload = f"layerdiff upload --again --run {each.id}"
            fix = f" If its process has ended, send it with `{upload}`."
            notify(
                f'Part of "{each.name}" is still in the spool and was not compared.{fix * streams}'
            )
