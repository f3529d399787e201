"""`layerdiff compare`"""

import argparse
from itertools import chain
from pathlib import Path

from layerdiff_client.cli import common, compare_options
from layerdiff_client.cli.progress import ProgressBar
from layerdiff_client.client import Client, window_query
from layerdiff_client.errors import ConfigurationError
from layerdiff_client.files import replacing
from layerdiff_core import api, render, settings, spool
from layerdiff_core.notices import notify
from layerdiff_core.render import bug_report, terminal
from layerdiff_core.report import CompareOptions, Report
from layerdiff_core.typed_text import parse_integer

EXIT_CODES = {"identical": 0, "within_noise": 0, "regression": 1, "inconclusive": 3}

_SUFFIXES = {
    ".txt": "text",
    ".json": "json",
    ".md": "markdown",
    ".csv": "csv",
    ".xml": "junit",
    ".html": "html",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "layerdiff compare [BASELINE] CANDIDATE [options]"
    parser.epilog = (
        "Exits 0 for identical or within noise, 1 for a regression, 2 for an error "
        "and 3 for inconclusive."
    )
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="names or ids; with one, it is compared with the project's baseline",
    )
    parser.add_argument(
        "--noise", metavar="RUN", help="a known-good run that sets the noise floor; '' for none"
    )
    compare_options.add_flags(parser)
    common.add_window(parser, "the candidate's passes")
    formats = parser.add_mutually_exclusive_group()
    common.add_json(formats)
    formats.add_argument(
        "--format",
        type=str.lower,
        choices=list(_SUFFIXES.values()),
        help="default: text, or what the suffix of --output means",
    )
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="write the report here")
    parser.add_argument(
        "--layers",
        type=common.argument(lambda text: text if text == "all" else parse_integer(text)),
        metavar="N",
        help="rows in the table of layers, or all",
    )
    common.add_project(parser)


def run(args: argparse.Namespace) -> int:
    if len(args.runs) > 2:
        raise ConfigurationError("Name two runs: `layerdiff compare BASELINE CANDIDATE`.")
    baseline, candidate = args.runs[0] if len(args.runs) == 2 else None, args.runs[-1]
    suffix = args.output.suffix.lower() if args.output else ""
    form = "json" if args.json else args.format or _SUFFIXES.get(suffix, "text")
    with common.open_client(args) as client:
        options = None
        if compare_options.are_given(args):
            project = client.run(candidate).project
            stored = client.rest.call(
                api.ProjectSettings, "GET", "/settings", project=project
            ).options
            options = compare_options.laid_over(stored, args)
        with ProgressBar("Comparing", transient=True) as progress:
            report = client.compare(
                baseline,
                candidate,
                noise=args.noise,
                options=options,
                since=args.since,
                until=args.until,
                progress=progress,
            )
        _warn_of_unsent_frames(report, streams=bool(client.rest.server))
        if form == "html":
            document = _page(client, report, options, args)
        else:
            document = _rendered(report, form, args)
    if args.output is None:
        common.write(document, utf8=form != "text")
    else:
        with replacing(args.output) as file:
            file.write(document.encode(errors="backslashreplace"))
        if not args.json:
            common.emit_paragraph(f"{report.verdict}: {report.summary}")
            common.emit(f"Wrote {args.output}.")
    return EXIT_CODES[report.verdict]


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


def _rendered(report: Report, form: str, args: argparse.Namespace) -> str:
    def layers(default: int) -> int | None:
        return {None: default, "all": None}.get(args.layers, args.layers)

    if form == "text":
        color = args.output is None and common.wants_color()
        width = common.terminal_width()
        return render.text(report, layers=layers(terminal.LAYERS), width=width, color=color)
    if form == "markdown":
        return render.markdown(report, layers=layers(bug_report.LAYERS))
    if form == "json":
        return common.to_json(report)
    return render.csv(report) if form == "csv" else render.junit(report)


def _page(
    client: Client, report: Report, options: CompareOptions | None, args: argparse.Namespace
) -> str:
    return client.rest.read(
        "GET",
        "/export/comparison.html",
        baseline=report.baseline.id,
        candidate=report.candidate.id,
        noise=report.noise.id if report.noise else "",
        options=options.model_dump_json() if options else None,
        **window_query(args.since, args.until),
    ).decode()
