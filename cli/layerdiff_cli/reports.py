"""Printing or writing a report, for the verbs that end in one."""

import argparse
import sys
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from layerdiff_cli import common
from layerdiff_cli.serving import DEFAULT_PORT
from layerdiff_client.client import Client, window_query
from layerdiff_client.files import replacing
from layerdiff_client.scratch import Scratch
from layerdiff_core import render
from layerdiff_core.config import settings
from layerdiff_core.config.typed_text import parse_integer, printable
from layerdiff_core.errors import LayerdiffError
from layerdiff_core.models import api
from layerdiff_core.models.prompts import without_prompts
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_core.notices import notify
from layerdiff_core.render import bug_report, terminal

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
        "--verbose", "-v", action="store_true", help="print the whole report, not the short one"
    )
    parser.add_argument(
        "--with-prompts",
        action="store_true",
        help="keep tokens and command lines in Markdown, CSV, JUnit and HTML",
    )
    parser.add_argument(
        "--layers",
        type=common.argument(lambda text: text if text == "all" else parse_integer(text)),
        metavar="N",
        help="rows in the table of layers, or all; implies --verbose",
    )


def deliver(
    client: Client,
    report: Report,
    args: argparse.Namespace,
    options: CompareOptions | None = None,
    *,
    kind: api.ReportKind | None = None,
    home: Client | None = None,
) -> int:
    """Print or write the report with its link, and return the exit code.

    Give the `kind` of a report that was made or changed here, and it is saved in the store.
    Where `client` is a scratch store, the report has a page only if it is saved in a `home`.
    """
    window = {end: vars(args).get(end) for end in ("since", "until")}
    request = api.ComparisonRequest(
        baseline=report.baseline.id,
        candidate=report.candidate.id,
        noise=report.noise.id if report.noise else "",
        options=options,
        **window_query(**window),
    )
    address = link = None
    if home or not isinstance(client, Scratch):
        address = _address(home or client, report, request, kind)
        link = address and _link(home or client, address)
    suffix = args.output.suffix.lower() if args.output else ""
    form = "json" if args.json else args.format or _SUFFIXES.get(suffix, "text")
    if form == "html":
        document = _page(client, request, None if home else address, args)
    else:
        document = _rendered(report, form, args, link)
    if args.output is None:
        common.write(document, utf8=form != "text")
    else:
        with replacing(args.output) as file:
            file.write(document.encode(errors="backslashreplace"))
        if not args.json:
            common.emit_paragraph(f"{report.verdict}: {report.summary}")
            common.emit(f"Wrote {args.output}.")
            if link:
                common.emit(link)
    return EXIT_CODES[report.verdict]


def _address(
    client: Client, report: Report, request: api.ComparisonRequest, kind: api.ReportKind | None
) -> str | None:
    """A report that took long to make is still printed if the server cannot give it a page."""
    try:
        if kind is None:
            return client.rest.call(api.Link, "POST", "/links", request).address
        choices = {name: getattr(request, name) for name in ("options", "since", "until")}
        return client.save_report(report, kind, **choices)
    except LayerdiffError as error:
        notify(f"The report has no page. {error}")
        return None


def _link(client: Client, address: str) -> str:
    """The line that leads to the report's page."""
    if client.rest.server:
        return f"Page: {client.rest.server}/{address}"
    try:
        return f"Page: {(settings.store_dir() / settings.URL_FILE).read_text()}/{address}"
    except OSError:
        return f"Page, after `layerdiff serve`: http://127.0.0.1:{DEFAULT_PORT}/{address}"


def _rendered(report: Report, form: str, args: argparse.Namespace, link: str | None) -> str:
    def layers(default: int) -> int | None:
        return {None: default, "all": None}.get(args.layers, args.layers)

    if form == "text":
        color = args.output is None and common.wants_color()
        width = common.terminal_width()
        if not args.verbose and args.layers is None:
            if not (args.with_prompts or (args.output is None and sys.stdout.isatty())):
                # A log often has more readers than the store, and the commands may hold secrets.
                blank = without_prompts(report).isolate_command
                report = report.model_copy(update={"isolate_command": blank})
            return render.brief(report, link=link, width=width, color=color)
        text = render.text(report, layers=layers(terminal.LAYERS), width=width, color=color)
        return text + (f"{printable(link)}\n" if link else "")
    if form == "markdown":
        shown = layers(bug_report.LAYERS)
        return render.markdown(report, layers=shown, with_prompts=args.with_prompts)
    if form == "json":
        return common.to_json(report)
    return (render.csv if form == "csv" else render.junit)(report, with_prompts=args.with_prompts)


def _page(
    client: Client, request: api.ComparisonRequest, address: str | None, args: argparse.Namespace
) -> str:
    query: dict[str, Any] = request.model_dump(mode="json")
    query["options"] = request.options and request.options.model_dump_json()
    query |= dict(parse_qsl(urlsplit(address or "").query))  # it may name a saved report
    path = "/export/comparison.html"
    return client.rest.read("GET", path, **query, with_prompts=args.with_prompts).decode()
