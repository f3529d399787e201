"""Adds what `isolate` found to the report on the run that it grafted."""

import shlex

from layerdiff_core.events import Grafting
from layerdiff_core.isolation import ModuleResult
from layerdiff_core.render.numbers import marked
from layerdiff_core.report import Culprit, OutputEffect, Report
from layerdiff_server.analysis.align.alignment import Alignment
from layerdiff_server.analysis.report.explain import percent


def why_not_comparable(alignment: Alignment) -> str | None:
    ours, theirs = alignment.candidate.grafting, alignment.baseline.grafting
    if theirs or (ours and ours.baseline != alignment.baseline.source.info.id):
        return "A run that `isolate` grafted can only be the candidate against its own baseline."
    return None


def add_causes(culprit: Culprit, grafting: Grafting) -> None:
    result = grafting.modules.get(culprit.module, ModuleResult())
    culprit.causes, culprit.reproducer = result.causes, result.reproducer
    sentences = [culprit.explanation]
    if result.format_error:
        sentences.append(f"Its weights' format explains about {percent(result.format_error)}.")
    sentences += [
        f"Cause: {cause.description} (this explains {cause.explained:.0%} of the error)."
        for cause in result.causes
    ] or ["Cause: no known pattern."]
    if result.harm:
        sentences.append(f"Harm: a KL of {marked('kl', result.harm, 'estimate')}.")
    culprit.explanation = " ".join(sentences)


def with_isolation(report: Report, grafting: Grafting) -> Report:
    for layer in report.layers:
        result = grafting.modules.get(layer.module, ModuleResult())
        layer.own_error, layer.harm = result.own_error, result.harm
        layer.precision |= {"own_error": "exact", "harm": "estimate"}
    report.output = OutputEffect.model_validate(grafting.output) if grafting.output else None
    report.proof, report.recommendation = grafting.proof, grafting.recommendation
    report.notes = [*grafting.notes, *report.notes]
    report.capture_hint = report.isolate_command = None
    if accepted := sum(result.accepted for result in grafting.modules.values()):
        report.summary += f" In {accepted:,} quantized modules, the format explains the error."
    if grafting.doubt and report.verdict in ("identical", "within_noise"):
        report.verdict = "inconclusive"
        report.summary = f"No module errs on exact inputs, but {grafting.doubt}."
    elif grafting.proof and grafting.proof.unexplained:
        if report.culprits:
            report.summary += " Without these faults, something is still unexplained."
        elif report.verdict in ("identical", "within_noise"):
            report.verdict = "inconclusive"
            report.summary = "No module errs on exact inputs, but the output moves more than noise."
    return report


def isolate_command(alignment: Alignment) -> str:
    runs = {"baseline": alignment.baseline, "candidate": alignment.candidate}
    words = ["layerdiff", "isolate"]
    for side, run in runs.items():
        words += [f"--{side}-command", str(run.environment.get("command") or side.upper())]
    return shlex.join(words)
