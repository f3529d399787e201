"""Culprits as they are told to people."""

from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.explain.compared import Compared
from layerdiff_core.config.rules import layer_index
from layerdiff_core.models.report import Culprit, Finding

_LEAST_REPEATS = 3


def fold(culprits: list[Culprit], compared: Compared) -> list[Finding]:
    """The same module at fault in several layers is one finding, and those come first."""
    groups: dict[str, list[Culprit]] = {}
    for culprit in culprits:
        groups.setdefault(role(culprit.module), []).append(culprit)
    findings = []
    for culprit in culprits:
        group = groups[role(culprit.module)]
        modules = [member.module for member in group]
        if len(group) < _LEAST_REPEATS and not every(modules, compared):
            title = culprit.module or "the root module"
            findings.append(
                Finding(title=title, modules=[culprit.module], explanation=culprit.explanation)
            )
        elif culprit is group[0]:
            words = _repetition(group, every(modules, compared))
            words += f" In {culprit.module}: {culprit.explanation}"
            title = f"{role(culprit.module)} ({len(group)} layers)"
            findings.append(Finding(title=title, modules=modules, explanation=words))
    return sorted(findings, key=lambda finding: len(finding.modules) == 1)


def every(modules: list[str], compared: Compared) -> str | None:
    """Such as "every self_attn", if no layer has one that is not among them."""
    shared = role(modules[0])
    labels = {call.label for call in compared.alignment.candidate.table.calls.values()}
    if len(modules) < 2 or sum(role(label) == shared for label in labels) > len(modules):
        return None
    return "every " + ("layer" if shared.endswith("*") else shared.rpartition(".")[2])


def _repetition(group: list[Culprit], all_of_them: str | None) -> str:
    inferred = sum("inferred_repeat" in member.signs for member in group)
    sentence = f"The fault repeats in layers {_layers(group)}"
    if all_of_them:
        sentence = f"The fault is in {all_of_them}: it repeats in layers {_layers(group)}"
    if inferred:
        return f"{sentence} (in {inferred} of them this is inferred from how the error builds up)."
    return sentence + "."


def _layers(group: list[Culprit]) -> str:
    numbers = sorted({layer_index(member.module) or 0 for member in group})
    if numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))
