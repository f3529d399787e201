"""What a report says to people, and in what order. Text and Markdown only lay it out."""

import json
from collections.abc import Iterator, Sequence

from pydantic import JsonValue

from layerdiff_core.models.prompts import HIDDEN_ID
from layerdiff_core.models.report import Coverage, Culprit, Layer, Report, Split
from layerdiff_core.render import numbers
from layerdiff_core.render.blocks import Block, Command, Item, Section, Table
from layerdiff_core.render.effects import conditions, effect, gates, harm, proof
from layerdiff_core.render.grades import ACCEPTED, replaced_grades
from layerdiff_core.render.numbers import counted, layer_value

_LISTED = 12  # entries of a long list; the JSON report has them all
_NAMED = 5  # modules in one sentence


def verdict_words(report: Report) -> str:
    return report.verdict.replace("_", " ")


def sections(report: Report, layers: int | None) -> list[Section]:
    """`layers` is the most rows in the table of layers. None lists everything, everywhere."""
    most = None if layers is None else _LISTED
    every = [
        Section("At fault", _findings(report)),
        Section("Other reasons", [Item("", message) for message in other_reasons(report)]),
        Section("Conditions", conditions(report)),
        Section("Proof", proof(report)),
        Section("Harm", harm(report, most)),
        Section("Gates", gates(report)),
        Section("Effect on the output", effect(report)),
        Section("Rounding that varies", _variations(report, most)),
        Section("Noise floor", _floor(report)),
        Section("Coverage", list(_coverage(report.coverage, most, report.is_audit))),
        Section("Differences between the runs", differences(report, most)),
        Section("Health of the candidate", _health(report, most)),
        Section("Layers", _layers(report, layers)),
        Section("Modules paired by their values", _inferred_map(report)),
        Section("Notes", [Item("", note) for note in report.notes]),
        Section("Next", _next_step(report)),
    ]
    return [section for section in every if section.blocks]


def other_reasons(report: Report) -> list[str]:
    """The faults and doubts that the summary had no room for."""
    messages = (each.message for each in report.reasons if each.kind in ("fault", "doubt"))
    return [message for message in dict.fromkeys(messages) if message not in report.summary]


def told_findings(report: Report) -> list[tuple[str, str, Culprit | None]]:
    """Each finding's title, explanation and first culprit. With none, each culprit is one."""
    culprits = {culprit.module: culprit for culprit in report.culprits}
    told = [(f.title, f.explanation, culprits.get(f.modules[0])) for f in report.findings]
    return told or [(each.module, each.explanation, each) for each in report.culprits]


def _findings(report: Report) -> list[Block]:
    return [
        Item(_module(title), " ".join([words, *_particulars(culprit, report)]))
        for title, words, culprit in told_findings(report)
    ]


def _particulars(culprit: Culprit | None, report: Report) -> Iterator[str]:
    if culprit is None:
        return
    if culprit.trigger and culprit.trigger not in report.summary:
        yield culprit.trigger
    if culprit.trigger and not report.is_audit:
        more = culprit.requests_affected - _NAMED
        yield f"Requests: {'; '.join(culprit.requests[:_NAMED])}{f'; {more:,} more' * (more > 0)}."
    if culprit.replicas and report.is_audit:
        yield f"Served by {', '.join(culprit.replicas[:_NAMED])}."
    if culprit.reproducer:
        yield f"Reproducer: {culprit.reproducer}"


def _floor(report: Report) -> list[Block]:
    """Its figure for the least fault that shows does not hold for an accepted quantization."""
    is_quantized = any(layer.accepted for layer in report.layers)
    return [report.floor.description] if report.floor and not is_quantized else []


def _variations(report: Report, most: int | None) -> list[Block]:
    items = [
        Item(
            f"{each.modules[0]}{f' and {len(each.modules) - 1} like it' * (len(each.modules) > 1)}",
            each.description,
        )
        for each in report.variations
    ]
    return _capped(items, most)


def _inferred_map(report: Report) -> list[Block]:
    if not report.inferred_map:
        return []
    lines = json.dumps(report.inferred_map, indent=1, ensure_ascii=False).splitlines()
    return ["Save this with --save-map FILE, edit it, and pass it back with --map:", Command(lines)]


def _coverage(coverage: Coverage, most: int | None, is_audit: bool) -> Iterator[Block]:
    yield (
        f"Compared {counted(coverage.tokens_compared, 'token')} in "
        f"{counted(coverage.modules_compared, 'module')}."
    )
    alone = "with no copy" if is_audit else "in the candidate only"
    for count, noun, fate in (
        (coverage.tokens_baseline_only, "token", "in the baseline only"),
        (coverage.tokens_candidate_only, "token", alone),
        (coverage.tokens_thinned, "token", "left out by thinning"),
        (coverage.frames_lost, "frame", "lost"),
    ):
        if count:
            yield Item("", f"{counted(count, noun)} {fate}.")
    for modules, fate in (
        (coverage.modules_baseline_only, "in the baseline only"),
        (coverage.modules_candidate_only, "in the candidate only"),
        (coverage.modules_unmapped, "whose rows could not be paired"),
    ):
        if modules:
            names = [_module(name) for name in modules[: most and _NAMED]]
            more = f" and {len(modules) - len(names):,} more" if len(names) < len(modules) else ""
            yield Item("", f"{counted(len(modules), 'module')} {fate}: {', '.join(names)}{more}.")
    yield from (Item("", f"Lost: {loss}") for loss in coverage.losses)
    yield from (Item("", f"Not seen: {unseen}") for unseen in coverage.unseen)
    yield from _capped([Item("", _split(split)) for split in coverage.splits], most and _NAMED)


def _split(split: Split) -> str:
    tie = {True: " It was a near tie", False: " It was not a near tie", None: ""}[split.near_tie]
    if tie:
        tie += "." if split.margin is None else f" (logit margin {split.margin:.3g})."
    ids = f": id {split.baseline_token} in the baseline, {split.candidate_token} in the candidate"
    is_shown = split.baseline_token != HIDDEN_ID
    return f"The tokens part ways at position {split.position}{ids * is_shown}.{tie}"


def differences(report: Report, most: int | None) -> list[Block]:
    blocks: list[Block] = []
    for kind in ("environment", "config", "attribute", "weight"):
        label = "" if kind == "weight" else f"{kind} "
        items = [
            Item(
                "",
                f"{label}{each.key}"
                + f": {_value(each.baseline)} -> {_value(each.candidate)}"
                * (each.baseline != each.candidate)
                + (f" ({each.note})" if each.note else ""),
            )
            for each in report.differences
            if each.kind == kind
        ]
        blocks += _capped(items, most and (_NAMED if kind == "weight" else most))
    return blocks


def _health(report: Report, most: int | None) -> list[Block]:
    order = ("error", "warning", "info")
    findings = sorted(report.health, key=lambda each: order.index(each.severity))
    items = [Item(_module(each.module), f"{each.severity}: {each.message}") for each in findings]
    return _capped(items, most)


def _layers(report: Report, limit: int | None) -> list[Block]:
    culprits = {culprit.module for culprit in report.culprits}
    shown = report.layers if limit is None else _layers_that_matter(report.layers, culprits, limit)
    if not shown:
        return []
    header = ["module", "rel L2", "worst row", "gain", "grade", "note"]
    grades = replaced_grades(report)
    rows = [
        [
            _module(layer.module),
            *(layer_value(layer, metric) for metric in ("rel_l2", "worst_row_rel_l2")),
            "-" if grades.get(layer.module) == ACCEPTED else layer_value(layer, "gain"),
            _grade(layer, grades.get(layer.module)),
            _remark(layer, culprits),
        ]
        for layer in shown
    ]
    same = sum(layer.identical for layer in report.layers)
    return [
        f"{len(shown):,} of {counted(len(report.layers), 'module')}, in order of completion. "
        f"Bit-identical: {same:,}.",
        Table(header, rows),
        "Gain is a module's error over what its inputs and rounding explain. A grade rates the "
        "size of the error, inherited or not. " + numbers.LEGEND,
    ]


def _layers_that_matter(layers: list[Layer], culprits: set[str], limit: int) -> list[Layer]:
    """The culprits, where the error starts and ends, and the modules that add the most."""
    differing = [i for i, layer in enumerate(layers) if not layer.identical]
    at_fault = [i for i, layer in enumerate(layers) if layer.module in culprits]
    broken = [i for i in differing if layers[i].nonfinite_rows or layers[i].zero_rows]
    by_gain = sorted(differing, key=lambda i: (-(layers[i].gain or 0), -(layers[i].rel_l2 or 0)))
    ends = differing[:1] + differing[-1:]
    ranked = dict.fromkeys([*at_fault[:1], *ends, *broken[:1], *at_fault, *by_gain])
    return [layers[i] for i in sorted(list(ranked)[:limit])]


def _grade(layer: Layer, replaced: str | None) -> str:
    if layer.grade is None or layer.identical:
        return "-"
    name = numbers.METRIC_NAMES.get(layer.headline, layer.headline)
    return f"{replaced or layer.grade}, {name} {layer_value(layer, layer.headline)}"


def _remark(layer: Layer, culprits: set[str]) -> str:
    remarks = [
        (layer.module in culprits, "AT FAULT"),
        (layer.identical, "identical"),
        (layer.nonfinite_rows, f"NaN or Inf in {counted(layer.nonfinite_rows, 'row')}"),
        (layer.zero_rows, counted(layer.zero_rows, "zero row")),
    ]
    return ", ".join(words for applies, words in remarks if applies)


def _next_step(report: Report) -> list[Block]:
    blocks: list[Block] = []
    if found := report.reproduction:
        blocks.append(found.description)
        blocks += [Command(found.command.splitlines())] if found.command else []
    if report.capture_hint:
        words = "For exact metrics and the tensors themselves, record both runs again with:"
        blocks += [words, Command([report.capture_hint])]
    if report.isolate_command:
        words = "For every culprit, its harm and its cause, run this, with each side's variables:"
        blocks += [words, Command([report.isolate_command])]
    return blocks


def _capped(items: Sequence[Item], most: int | None) -> list[Block]:
    if most is None or len(items) <= most + 1:
        return list(items)
    return [*items[:most], Item("", f"and {len(items) - most:,} more, listed in the JSON report")]


def _module(path: str) -> str:
    return path or "(root)"


def _value(value: JsonValue) -> str:
    if value is None:
        return "(none)"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else text[:117] + "..."
