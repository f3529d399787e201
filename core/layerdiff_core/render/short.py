"""The short report that the terminal shows by default."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from layerdiff_core.config.typed_text import printable
from layerdiff_core.models.gates import flag_of
from layerdiff_core.models.report import Report
from layerdiff_core.models.verdict import PASSES
from layerdiff_core.render.blocks import Item
from layerdiff_core.render.effects import condition_state, gate_value, output_value, proof
from layerdiff_core.render.numbers import counted, layer_value, marked, percent
from layerdiff_core.render.outline import differences, other_reasons, told_findings
from layerdiff_core.render.terminal import heading, wrapped

PASS_LINES, FAULT_LINES = 8, 16

_MOST_FINDINGS = 3  # that are explained; the others are only named
_FINDING_LINES = 4  # more lines for each of those after the first
_NAMED = 3
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


class _Need(IntEnum):
    """Room goes to the sentences in this order."""

    ALWAYS = 0
    HIGH = 1
    MIDDLE = 2
    LOW = 3


@dataclass(eq=False)
class _Paragraph:
    pieces: Sequence[str]  # sentences, or lines if `is_verbatim`
    first: _Need  # of the first piece
    rest: _Need
    indent: str = ""
    is_verbatim: bool = False  # all or nothing, and never wrapped
    shown: int = 0

    def lines(self, width: int) -> list[str]:
        if self.is_verbatim:
            return [self.indent + printable(line) for line in self.pieces if self.shown]
        return wrapped(" ".join(self.pieces[: self.shown]), width, self.indent, self.indent)


def brief(report: Report, *, link: str | None = None, width: int = 100, color: bool = False) -> str:
    """A pass in 8 lines, and one fault in 16. Sentences that do not fit are left out whole."""
    paragraphs = [each for each in _paragraphs(report, link) if each.pieces]
    more = min(max(len(report.findings), 1), _MOST_FINDINGS) - 1
    room = (PASS_LINES if report.verdict in PASSES else FAULT_LINES + _FINDING_LINES * more) - 1

    def lines() -> list[str]:
        return [line for each in paragraphs for line in each.lines(width)]

    for need in _Need:
        # The paragraphs take turns, so that one long paragraph does not take all the room.
        waiting = deque(paragraphs)
        while waiting:
            each = waiting.popleft()
            if each.shown < len(each.pieces) and (each.rest if each.shown else each.first) == need:
                each.shown += 1
                if need == _Need.ALWAYS or len(lines()) <= room:
                    waiting.append(each)
                else:
                    each.shown -= 1
    return "\n".join([heading(report, color), *lines()]) + "\n"


def _prose(words: str, first: _Need, rest: _Need | None = None, indent: str = "") -> _Paragraph:
    return _Paragraph(_SENTENCE_END.split(words) if words else [], first, rest or first, indent)


def _verbatim(lines: Sequence[str], need: _Need, indent: str = "") -> _Paragraph:
    return _Paragraph(lines, need, need, indent, is_verbatim=True)


def _paragraphs(report: Report, link: str | None) -> Iterator[_Paragraph]:
    yield _prose(report.summary, _Need.ALWAYS, _Need.HIGH)
    yield from _findings(report)
    yield _prose(" ".join(other_reasons(report)), _Need.MIDDLE, _Need.LOW)
    yield _prose(_output(report), _Need.ALWAYS, _Need.HIGH)
    yield _prose(_not_compared(report), _Need.ALWAYS, _Need.MIDDLE)
    yield _prose(_passed_gates(report), _Need.MIDDLE)
    yield _prose(_harm(report), _Need.MIDDLE)
    for each in report.variations[:1]:
        yield _prose(f"{_some(each.modules, 1)}: {each.description}", _Need.MIDDLE)
    if report.verdict not in PASSES:
        changes = [each.text for each in differences(report, None) if isinstance(each, Item)]
        yield _prose(f"The runs differ in {_some(changes)}." * bool(changes), _Need.LOW)
    for note in report.notes:
        yield _Paragraph([note], _Need.LOW, _Need.LOW)
    yield _next_step(report)
    yield _verbatim(["Add --verbose for the whole report."], _Need.LOW)
    yield _verbatim([link] if link else [], _Need.ALWAYS)


def _findings(report: Report) -> Iterator[_Paragraph]:
    told = told_findings(report)
    yield _verbatim(["At fault"] if told else [], _Need.ALWAYS)
    for title, explanation, culprit in told[:_MOST_FINDINGS]:
        yield _verbatim([title or "(root)"], _Need.ALWAYS, " " * 2)
        yield _prose(explanation, _Need.ALWAYS, _Need.HIGH, " " * 6)
        if culprit and culprit.trigger and culprit.trigger not in report.summary:
            yield _prose(culprit.trigger, _Need.HIGH, indent=" " * 6)
        if culprit and culprit.reproducer:
            yield _verbatim([f"Reproducer: {culprit.reproducer}"], _Need.HIGH, " " * 6)
    if rest := [title for title, _, _ in told[_MOST_FINDINGS:]]:
        yield _prose(f"Also at fault: {_some(rest)}.", _Need.ALWAYS, indent=" " * 2)


def _output(report: Report) -> str:
    if proven := proof(report):
        return str(proven[0])
    if (output := report.output) is None:
        return ""
    if spoiled := sum(
        each.nonfinite_rows for each in report.layers if each.module == output.module
    ):
        return f"Output: NaN or Inf at {counted(spoiled, 'position')}."
    words = (
        f"Output: the same top token at {percent(output.top1_agreement)} of "
        f"{counted(output.tokens, 'position')}, mean KL {output_value(output, 'kl_mean')}"
    )
    if output.logprob_diff_max is not None:
        words += f", log p off by up to {output_value(output, 'logprob_diff_max')}"
    return words + "."


def _not_compared(report: Report) -> str:
    coverage = report.coverage
    alone = "with no copy" if report.is_audit else "of the candidate alone"
    tokens = {
        "of the baseline alone": coverage.tokens_baseline_only,
        alone: coverage.tokens_candidate_only,
        "left out by thinning": coverage.tokens_thinned,
    }
    parts = [f"{counted(count, 'token')} {fate}" for fate, count in tokens.items() if count]
    modules = [*coverage.modules_baseline_only, *coverage.modules_candidate_only]
    if modules := [*modules, *coverage.modules_unmapped]:
        parts.append(counted(len(modules), "unpaired module"))
    if coverage.frames_lost:
        parts.append(counted(coverage.frames_lost, "lost frame"))
    sentences = [f"Not compared: {', '.join(parts)}."] * bool(parts)
    for state, label in (("not reached", "Conditions not reached"), ("failed", "Failed under")):
        if names := [each.name for each in report.conditions if condition_state(each) == state]:
            sentences.append(f"{label}: {_some(names, 2 * _NAMED)}.")
    unseen = (each for each in coverage.unseen if each not in report.summary)
    return " ".join([*sentences, *(f"Not seen: {each}" for each in unseen)])


def _passed_gates(report: Report) -> str:
    passed = [
        f"{flag_of(gate.gate)} {gate.limit:g} ({gate_value(gate, gate.value)})"
        for gate in report.gates
        if gate.status == "passed"
    ]
    return f"Gates passed: {', '.join(passed)}." * bool(passed)


def _harm(report: Report) -> str:
    """Culprits have their harm in their explanation."""
    harmful = sorted((each for each in report.layers if each.harm), key=lambda e: -(e.harm or 0))
    if report.culprits or not any(each.accepted for each in harmful):
        return ""
    worst = (f"{each.module} {layer_value(each, 'harm')}" for each in harmful[:2])
    return f"Most harm: {', '.join(worst)}."


def _next_step(report: Report) -> _Paragraph:
    if found := report.reproduction:
        return _verbatim([found.description, *(found.command or "").splitlines()], _Need.HIGH)
    if advice := report.recommendation:
        kl = marked("kl", advice.kl_after, "exact")
        words = f"For a mean KL of {kl}, keep these in high precision: {advice.rules}"
        return _verbatim([words], _Need.HIGH)
    command = report.isolate_command
    return _verbatim([f"Next: {command}"] if command else [], _Need.HIGH)


def _some(names: Sequence[str], most: int = _NAMED) -> str:
    listed = ", ".join(name or "(root)" for name in names[:most])
    return listed + f" and {len(names) - most:,} more" * (len(names) > most)
