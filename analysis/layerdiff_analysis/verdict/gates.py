"""Judges the gates on the model's output."""

import math

from layerdiff_analysis.verdict.decision import decided, doubt, fault, has_evidence, no_data
from layerdiff_core.models.gates import Gates, GateStatus, flag_of
from layerdiff_core.models.report import GateResult, OutputEffect, Precision, Report
from layerdiff_core.render.numbers import beside_limit

_SUBJECTS = {
    "max_kl": "The mean KL",
    "min_top1": "Top-1 agreement",
    "max_perplexity_ratio": "The ratio of perplexities",
    "max_logprob_diff": "The mean change in log p",
    "max_token_logprob_diff": "The largest change in log p",
    "max_sequence_ratio": "The furthest sequence's importance ratio",
}
_ON_LOGITS = ("max_kl", "min_top1")  # these need the rows of logits, which thinning leaves out
_PEAKS = ("max_token_logprob_diff",)  # more tokens could only raise these
# The worst row's true angle lies within these factors of the largest that the sketches give.
_ANGLE_RANGE = (1 / 1.5, 1.3)


def with_gates(report: Report, gates: Gates) -> Report:
    """A failed gate is a fault, whatever the modules say. An undecided one blocks a pass."""
    results = [
        _on_cosine(limit, report)
        if gate == "min_cosine"
        else _result(gate, limit, report.output, report.noise_output)
        for gate, limit in gates.limits().items()
    ]
    # Where nothing was compared, an undecided gate takes nothing from other stretches.
    undecided = doubt if has_evidence(report.reasons) else no_data
    failures = [
        fault("gate_failed", each.explanation, gate=each.gate)
        for each in results
        if each.status == "failed"
    ]
    doubts = [
        undecided("gate_undecided", each.explanation, gate=each.gate, provisional=True)
        for each in results
        if each.status == "undecided"
    ]
    report = report.model_copy(update={"gates": results})
    return decided(report, [*failures, *report.reasons, *doubts])


def _result(
    gate: str, limit: float, output: OutputEffect | None, noise: OutputEffect | None
) -> GateResult:
    value, named = _value(gate, output), f"{flag_of(gate)} {limit:g}"
    status: GateStatus = "undecided"
    precision: Precision = "exact"
    if output is None or value is None:
        needs = "logits" if output is None else "logits and the tokens that came next"
        words = f"{named} cannot be judged: it needs {needs} on both sides."
    elif gate in _ON_LOGITS:
        status, precision, words = _on_logits(gate, limit, value, output)
    else:
        unknown = output.logprob_tokens_unknown
        precision = "estimate" if unknown else "exact"
        words = f"{_SUBJECTS[gate]} is {beside_limit(value, limit)}"
        if value > limit and (not unknown or gate in _PEAKS):
            status, words = "failed", f"{words}, beyond {named}."
        elif unknown:
            words += f", but a run lacks log p for {unknown:,} tokens, so {named} is undecided."
        else:
            status, words = "passed", f"{words}, within {named}."
    return GateResult(
        gate=gate,
        limit=limit,
        status=status,
        value=value,
        precision=precision,
        noise_value=_value(gate, noise),
        explanation=words,
    )


def _on_cosine(limit: float, report: Report) -> GateResult:
    """The output is that of the last compared module to finish, which is the root if it can be."""
    named = f"--min-cosine {limit:g}"
    result = GateResult(gate="min_cosine", limit=limit, status="undecided", explanation="")
    if not report.layers or any(r.code == "output_not_compared" for r in report.reasons):
        result.explanation = f"{named} cannot be judged: it needs the output on both sides."
        return result
    output = report.layers[-1]
    if output.worst_row_cosine is None:
        result.status, result.explanation = "failed", f"The output has NaN or Inf, beyond {named}."
        return result
    result.value, result.precision = output.worst_row_cosine, output.precision["worst_row_cosine"]
    angle, is_exact = math.acos(result.value), result.precision == "exact"
    best, worst = (
        math.cos(min(angle * f, math.pi)) for f in ((1, 1) if is_exact else _ANGLE_RANGE)
    )
    words = (
        f"The worst row's cosine is {'about ' * (not is_exact)}{beside_limit(result.value, limit)}"
    )
    if best < limit:
        result.status, words = "failed", f"{words}, beyond {named}."
    elif report.coverage.tokens_thinned:
        words += f" in the tokens that were kept, so {named} is undecided. Keep all tokens."
    elif worst >= limit and result.precision != "bound":
        result.status, words = "passed", f"{words}, within {named}."
    else:
        words += (
            f", too near {named} to decide from sketches. For the exact value, record both runs "
            f"with LAYERDIFF_FULL={output.module or '*'}."
        )
    result.explanation = words
    return result


def _on_logits(
    gate: str, limit: float, value: float, output: OutputEffect
) -> tuple[GateStatus, Precision, str]:
    """The gate is decided only if it holds, or fails, whatever the thinned positions hold."""
    named, thinned = f"{flag_of(gate)} {limit:g}", output.tokens_thinned
    share = output.tokens / (output.tokens + thinned)
    is_bound = gate == "max_kl" and output.precision["kl_mean"] != "exact"
    precision: Precision = "estimate" if thinned else "bound" if is_bound else "exact"
    words = f"{_SUBJECTS[gate]} is {'at least ' * is_bound}{beside_limit(value, limit)}"
    words += f" at {output.tokens:,} of {output.tokens + thinned:,} positions" * bool(thinned)
    upper = math.inf if output.kl_mean_upper is None else output.kl_mean_upper
    if gate == "min_top1":
        fails, holds = value * share + (1 - share) < limit, value * share >= limit
    else:
        fails, holds = value * share > limit, not thinned and (not is_bound or upper <= limit)
    if fails:
        return "failed", precision, f"{words}, beyond {named}."
    if holds:
        words += f" and at most about {upper:.3g}" * is_bound
        return "passed", precision, f"{words}, within {named}."
    if thinned:
        words += (
            f". The others kept no logits, so {named} is undecided. Keep all tokens, or set a "
            "gate on log p, which is known for every token."
        )
    else:
        words += (
            f" and may be {upper:.3g}, so {named} is undecided. For the exact KL, record both "
            f"runs with LAYERDIFF_FULL={output.module or '*'}."
        )
    return "undecided", precision, words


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
