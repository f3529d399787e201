"""Limits, classes and map entries that chose nothing, most often because of a typing mistake."""

from collections.abc import Iterator

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.module_names import map_pattern
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_core.config.rules import Rules
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_core.notices import closest

_MOST_NOTES = 20


def with_unused_options(report: Report, alignment: Alignment, options: CompareOptions) -> Report:
    if alignment.candidate.table.calls and alignment.baseline.table.calls:
        notes = zip(range(_MOST_NOTES), _unused(alignment, options), strict=False)
        report.notes = [*(note for _, note in notes), *report.notes]
    return report


def _unused(alignment: Alignment, options: CompareOptions) -> Iterator[str]:
    calls = alignment.candidate.table.calls.values()
    modules = {(name, call.cls) for call in calls for name in (call.label, call.module)}
    ours, theirs = _paths(alignment.candidate), _paths(alignment.baseline)
    for kind, entries in (("limit", options.limits), ("class", options.classes)):
        for rule in entries:
            rules = Rules.parse(rule)
            if not any(rules.matches(*module) for module in modules):
                yield _note(f"The {kind} for", rule, "candidate", ours)
    for path, targets in options.module_map.items():
        if not _names_any(path, ours):
            yield _note("The map's entry", path, "candidate", ours)
            continue
        for target in [targets] if isinstance(targets, str) else targets:
            if not _names_any(target, theirs):
                yield _note("The map's target", target, "baseline", theirs)


def _paths(run: RunIndex) -> set[str]:
    """A map may also name a module that has weights and was never called."""
    called = {name for key, call in run.table.calls.items() for name in (key.place, call.module)}
    return called.union(*(model.modules for model in run.models.values()))


def _names_any(pattern: str, paths: set[str]) -> bool:
    return any(map(map_pattern(pattern).fullmatch, paths))


def _note(subject: str, entry: str, side: str, paths: set[str]) -> str:
    names = {path.rpartition(".")[2] for path in paths}
    last = entry.rpartition(".")[2]
    guess = None if last in names or not last.isidentifier() else closest(last, sorted(names))
    hint = f' Closest name: "{guess}".' if guess else ""
    return f'{subject} "{entry[:100]}" matches no module of the {side}, so it has no effect.{hint}'
