"""The effect on the model's output, and the gates on it."""

import math

from layerdiff_core.gates import Gates, GateStatus, flag_of
from layerdiff_core.report import GateResult, OutputEffect, Precision, Report
from layerdiff_server.analysis.measure.next_tokens import next_token_figures
from layerdiff_server.analysis.report.compared import Compared

_SUBJECTS = {
    "max_kl": "The mean KL",
    "min_top1": "Top-1 agreement",
    "max_perplexity_ratio": "The ratio of perplexities",
    "max_logprob_diff": "The mean change in log p",
    "max_token_logprob_diff": "The largest change in log p",
    "max_sequence_ratio": "The furthest sequence's importance ratio",
}
_PEAKS = ("max_token_logprob_diff",)  # more tokens could only raise these


def output_effect(compared: Compared) -> OutputEffect | None:
    if (effect := compared.totals.output_effect()) is None:
        return None
    runs = compared.alignment.baseline, compared.alignment.candidate
    figures = next_token_figures(*runs, compared.totals.output_roots)
    precision: Precision = "estimate" if figures["logprob_tokens_unknown"] else "exact"
    marks = dict.fromkeys(("logprob_diff", "perplexity", "sequence_ratio"), precision)
    return effect.model_copy(update=figures | {"precision": effect.precision | marks})


def with_gates(report: Report, gates: Gates) -> Report:
    """A failed gate is a regression, whatever the modules say. An undecided one forbids a pass."""
    report.gates = [
        _result(gate, limit, report.output, report.noise_output)
        for gate, limit in gates.limits().items()
    ]
    failed, undecided = (
        " ".join(each.explanation for each in report.gates if each.status == status)
        for status in ("failed", "undecided")
    )
    if failed:
        report.verdict, report.summary = "regression", f"{failed} {report.summary}"
    elif undecided and report.verdict in ("identical", "within_noise"):
        report.verdict, report.summary = "inconclusive", f"{undecided} {report.summary}"
    return report


def _result(
    gate: str, limit: float, output: OutputEffect | None, noise: OutputEffect | None
) -> GateResult:
    value, named = _value(gate, output), f"{flag_of(gate)} {limit:g}"
    status: GateStatus = "undecided"
    precision: Precision = "exact"
    if output is None or value is None:
        needs = "logits" if output is None else "logits and the tokens that came next"
        words = f"{named} cannot be judged: it needs {needs} in both runs."
    else:
        is_beyond = value < limit if gate == "min_top1" else value > limit
        is_bound = gate == "max_kl" and output.precision["kl_mean"] != "exact"
        unknown = output.logprob_tokens_unknown * (gate not in ("max_kl", "min_top1"))
        precision = "bound" if is_bound else "estimate" if unknown else "exact"
        words = f"{_SUBJECTS[gate]} is {'at least ' * is_bound}{value:.4g}"
        upper = math.inf if output.kl_mean_upper is None else output.kl_mean_upper
        if is_beyond and (not unknown or gate in _PEAKS):
            status, words = "failed", f"{words}, beyond {named}."
        elif unknown:
            words += f", but a run lacks log p for {unknown:,} tokens, so {named} is undecided."
        elif is_bound and upper > limit:
            words += (
                f" and may be {upper:.3g}, so {named} is undecided. For the exact KL, record both "
                f"runs with LAYERDIFF_FULL={output.module or '*'}."
            )
        else:
            status = "passed"
            words += f" and at most about {upper:.3g}" * is_bound + f", within {named}."
    return GateResult(
        gate=gate,
        limit=limit,
        status=status,
        value=value,
        precision=precision,
        noise_value=_value(gate, noise),
        explanation=words,
    )


def _value(gate: str, output: OutputEffect | None) -> float | None:
    if output is None:
        return None
    before, after = output.perplexity_baseline, output.perplexity_candidate
    low, high = output.sequence_ratio_min, output.sequence_ratio_max
    return {
        "max_kl": math.inf if output.kl_mean is None else output.kl_mean,
        "min_top1": output.top1_agreement,
        "max_perplexity_ratio": after / before if before and after else None,
        "max_logprob_diff": output.logprob_diff_mean,
        "max_token_logprob_diff": output.logprob_diff_max,
        "max_sequence_ratio": None if high is None else max(high, 1 / low if low else math.inf),
    }[gate]
