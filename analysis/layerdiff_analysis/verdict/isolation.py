"""Adds what `isolate` found to the reasons of the comparison with the run that it grafted."""

from collections.abc import Iterator

from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.verdict.carrying import distinct
from layerdiff_analysis.verdict.decision import agrees, decided, doubt, has_evidence
from layerdiff_analysis.verdict.excuses import gains_beyond_format
from layerdiff_core.events import Grafting
from layerdiff_core.models.report import Report
from layerdiff_core.models.verdict import Reason

# What honest quantization does to a plain comparison. Grafting judges these again.
_OF_QUANTIZATION = frozenset({"culprit", "drift", "logprobs_moved", "greedy_output_changed"})
_OF_GATES = frozenset({"gate_failed", "gate_undecided"})


def plain_reasons(plain: Report, is_quantized: bool, tokens_left_out: int) -> list[Reason]:
    """What the comparison without grafts holds against a pass, for `Grafting.reasons`."""
    reasons = []
    for reason in plain.reasons:
        if reason.kind not in ("fault", "doubt") or reason.code in _OF_GATES:
            continue
        if reason.code == "raised":
            reasons.append(reason)
        elif not (is_quantized and reason.code in _OF_QUANTIZATION):
            words = f"The plain comparison gives no pass: {reason.message}"
            reasons.append(doubt("plain_comparison", words, source=reason.code))
    if is_quantized and tokens_left_out:
        words = (
            f"{tokens_left_out:,} tokens were not grafted, so their error cannot be put down to "
            "the weights' format. Raise LAYERDIFF_FULL_BYTES, or send fewer tokens."
        )
        reasons.append(doubt("tokens_not_grafted", words, tokens=tokens_left_out))
    return reasons


def with_isolation_reasons(report: Report, grafting: Grafting, expected: Expected) -> Report:
    return decided(report, distinct([*report.reasons, *_reasons(report, grafting, expected)]))


def _reasons(report: Report, grafting: Grafting, expected: Expected) -> Iterator[Reason]:
    # A culprit accounts for what the plain comparison saw.
    yield from (
        r for r in grafting.reasons if not (report.culprits and r.code == "plain_comparison")
    )
    if grafting.doubt and not report.culprits:
        yield doubt("plain_comparison", f"No module errs on exact inputs, but {grafting.doubt}.")
    yield from gains_beyond_format(expected, grafting)
    if grafting.proof and grafting.proof.unexplained:
        words = "No module errs on exact inputs, but the output moves more than noise."
        if report.culprits:
            words = "Without these faults, something is still unexplained."
        yield doubt("unexplained", words)
    accepted = sum(result.accepted for result in grafting.modules.values())
    if accepted and has_evidence(report.reasons):
        words = f"In {accepted:,} quantized modules, the format explains the error."
        yield agrees("quantization_accepted", words, modules=accepted)
