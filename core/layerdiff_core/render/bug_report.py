"""Markdown to paste into an issue."""

import re

from layerdiff_core import __version__
from layerdiff_core.config.typed_text import printable
from layerdiff_core.models.prompts import without_prompts
from layerdiff_core.models.report import Report, RunRef
from layerdiff_core.render.blocks import Block, Command, Item, Table
from layerdiff_core.render.outline import sections, verdict_words

LAYERS = 20

# An underscore inside a word is plain text, and module paths are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|^[-+=>](?!$)|(?<=^\d)[.)]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", "@": "@&#8203;"})


def markdown(report: Report, *, layers: int | None = LAYERS, with_prompts: bool = False) -> str:
    report = report if with_prompts else without_prompts(report)
    runs = {"Baseline": report.baseline, "Candidate": report.candidate, "Noise run": report.noise}
    parts = [
        f"## layerdiff: {verdict_words(report)}",
        _escaped(report.summary),
        "\n".join(
            "- "
            + _escaped(f"{role}: {run.name} (project {run.project}, id {run.id}{_commit(run)})")
            for role, run in runs.items()
            if run
        ),
    ]
    for section in sections(report, layers):
        parts.append(f"### {section.title}")
        previous: Block = ""
        for block in section.blocks:
            if isinstance(block, Item) and isinstance(previous, Item):
                parts[-1] += "\n" + _block(block)
            else:
                parts.append(_block(block))
            previous = block
    return "\n\n".join([*parts, f"Written by layerdiff {__version__}."]) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Table):
        rows = [block.header, ["---"] * len(block.header)]
        rows += [[_escaped(cell) for cell in row] for row in block.rows]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if isinstance(block, Command):
        line = "\n".join(map(printable, block.lines))
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", line))])
        return f"{fence}\n{line}\n{fence}"
    if isinstance(block, Item):
        subject = f"**{_escaped(block.subject)}**: " if block.subject else ""
        return f"- {subject}{_escaped(block.text)}"
    return _escaped(block)


def _escaped(words: str) -> str:
    """Text that makes no link, image, tag or mention."""
    return _MARKUP.sub(r"\\\g<0>", printable(words).strip()).translate(_ENTITIES)


def _commit(run: RunRef) -> str:
    return f", commit {run.git}" if run.git else ""
