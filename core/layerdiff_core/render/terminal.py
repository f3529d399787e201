"""Plain text that reads well over SSH and in a CI log."""

import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from layerdiff_core.config.typed_text import printable
from layerdiff_core.models.report import Report, RunRef
from layerdiff_core.render.blocks import Block, Command, Item, Table
from layerdiff_core.render.outline import sections, verdict_words

LAYERS = 10

_BOLD = "1"
_COLORS = {
    "identical": "1;32",
    "within_noise": "1;32",
    "regression": "1;31",
    "inconclusive": "1;33",
}


def text(
    report: Report, *, layers: int | None = LAYERS, width: int = 100, color: bool = False
) -> str:
    """The whole report."""
    lines = [heading(report, color), *wrapped(report.summary, width)]
    for section in sections(report, layers):
        lines += ["", _styled(section.title, _BOLD, color)]
        for block in section.blocks:
            lines += _block(block, width)
    return "\n".join(lines) + "\n"


def heading(report: Report, color: bool) -> str:
    verdict = _styled(verdict_words(report).upper(), _COLORS[report.verdict], color)
    subject = f"{_run(report.candidate)} against {_run(report.baseline)}"
    if report.conditions or report.is_audit:
        subject = f"{'check' if report.conditions else 'audit'} of {_run(report.candidate)}"
    noise = f", with the noise of {_run(report.noise)}" if report.noise else ""
    return f"{verdict}: {subject}{noise}"


def _styled(words: str, style: str, color: bool) -> str:
    return f"\x1b[{style}m{words}\x1b[0m" if color else words


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Aligned columns. No cell is cut short, since names get copied from here."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(_columns, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - _columns(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]


def wrapped(words: str, width: int, first: str = "", rest: str = "") -> list[str]:
    return textwrap.wrap(
        printable(words),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _block(block: Block, width: int) -> Iterator[str]:
    if isinstance(block, Table):
        yield from (f"  {line}" for line in table(block.header, block.rows))
    elif isinstance(block, Command):
        yield from (f"    {printable(line)}" for line in block.lines)
    elif isinstance(block, Item) and block.subject:
        yield f"  {printable(block.subject)}"
        yield from wrapped(block.text, width, " " * 6, " " * 6)
    elif isinstance(block, Item):
        yield from wrapped(block.text, width, "  - ", "    ")
    else:
        yield from wrapped(block, width, "  ", "  ")


def _run(run: RunRef) -> str:
    commit = f", commit {run.git}" if run.git else ""
    return printable(f'"{run.name}" ({run.id[:8]}{commit})')


def _columns(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    return sum(
        0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF")
        for each in cell
    )
