"""Culprits as they are told to people."""

from layerdiff_core.report import Culprit, Finding
from layerdiff_core.rules import layer_index
from layerdiff_server.analysis.align.module_names import role

_LEAST_REPEATS = 3


def fold(culprits: list[Culprit]) -> list[Finding]:
    """The same module at fault in several layers is one finding."""
    groups: dict[str, list[Culprit]] = {}
    for culprit in culprits:
        groups.setdefault(role(culprit.module), []).append(culprit)
    findings = []
    for culprit in culprits:
        group = groups[role(culprit.module)]
        if len(group) < _LEAST_REPEATS:
            title = culprit.module or "the root module"
            findings.append(
                Finding(title=title, modules=[culprit.module], explanation=culprit.explanation)
            )
        elif culprit is group[0]:
            findings.append(
                Finding(
                    title=f"{role(culprit.module)} ({len(group)} layers)",
                    modules=[member.module for member in group],
                    explanation=f"{_repetition(group)} In {culprit.module}: {culprit.explanation}",
                )
            )
    return findings


def _repetition(group: list[Culprit]) -> str:
    inferred = sum("inferred_repeat" in member.signs for member in group)
    sentence = f"The fault repeats in layers {_layers(group)}"
    if inferred:
        return f"{sentence} (in {inferred} of them this is inferred from how the error builds up)."
    return sentence + "."


def _layers(group: list[Culprit]) -> str:
    numbers = sorted({layer_index(member.module) or 0 for member in group})
    if numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))
