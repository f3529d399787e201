"""Adds what `isolate` found to the report on the run that it grafted."""

import shlex

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_core.events import Grafting
from layerdiff_core.models.isolation import ModuleResult
from layerdiff_core.models.report import Culprit, OutputEffect, Report
from layerdiff_core.render.numbers import error_percent, marked


def add_causes(culprit: Culprit, grafting: Grafting) -> None:
    result = grafting.modules.get(culprit.module, ModuleResult())
    culprit.causes, culprit.reproducer = result.causes, result.reproducer
    sentences = [culprit.explanation]
    if result.format_error:
        sentences.append(f"Its number format explains about {error_percent(result.format_error)}.")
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
        layer.accepted = result.accepted
        layer.precision |= {"own_error": "exact", "harm": "estimate"}
    report.output = OutputEffect.model_validate(grafting.output) if grafting.output else None
    kl = grafting.proof.kl_before if grafting.proof and grafting.is_whole else None
    if kl is not None and report.output and not report.output.tokens_thinned:
        report.output.kl_mean = report.output.kl_mean_upper = kl
        report.output.precision["kl_mean"] = "exact"
    report.proof, report.recommendation = grafting.proof, grafting.recommendation
    report.notes = [*grafting.notes, *report.notes]
    report.capture_hint = report.isolate_command = None
    return report


def isolate_command(alignment: Alignment) -> str:
    runs = {"baseline": alignment.baseline, "candidate": alignment.candidate}
    words = ["layerdiff", "isolate"]
    for side, run in runs.items():
        words += [f"--{side}-command", str(run.environment.get("command") or side.upper())]
    return shlex.join(words + ["--expect", "quantization"] * bool(new_quantization(alignment)))


def new_quantization(alignment: Alignment) -> str | None:
    """The candidate's format, if it is quantized and the baseline is not quantized in that way."""
    ours, theirs = (
        r.environment.get("quantization") for r in (alignment.candidate, alignment.baseline)
    )
    return str(ours) if ours and ours != theirs else None
