"""Printing or writing a report, for the verbs that end in one."""

import argparse
from pathlib import Path

from layerdiff_client.cli import common
from layerdiff_client.client import Client, window_query
from layerdiff_client.files import replacing
from layerdiff_core import render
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


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 for identical or within noise, 1 for a regression, 2 for an error "
        "and 3 for inconclusive."
    )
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


def deliver(
    client: Client, report: Report, args: argparse.Namespace, options: CompareOptions | None = None
) -> int:
    """Return the exit code."""
    suffix = args.output.suffix.lower() if args.output else ""
    form = "json" if args.json else args.format or _SUFFIXES.get(suffix, "text")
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
        **window_query(vars(args).get("since"), vars(args).get("until")),
    ).decode()
