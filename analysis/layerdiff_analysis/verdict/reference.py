"""Adds what reference models and earlier audits found to the audit of a run's copies."""

from collections.abc import Sequence

from layerdiff_analysis.explain.output import pooled
from layerdiff_analysis.verdict.carrying import distinct
from layerdiff_analysis.verdict.decision import agrees, decided, fault
from layerdiff_analysis.verdict.gates import with_gates
from layerdiff_core.models.api import AuditFinding, SliceResult
from layerdiff_core.models.gates import Gates
from layerdiff_core.models.report import Finding, Report
from layerdiff_core.models.verdict import Reason

# The reference records every module, so it is nothing against the run that the run has fewer.
_OF_A_RICHER_BASELINE = frozenset({"few_modules", "output_not_compared"})
# The audit of the copies reports these of the whole run. A slice has gaps by design.
_OF_THE_RUN = frozenset({"raised", "data_lost", "unseen", "frames_missing", "requests_missing"})


def slice_reasons(report: Report) -> list[Reason]:
    """The reasons of one slice's comparison with its replay, as the audit will have them."""
    reasons = []
    for reason in report.reasons:
        is_richer = reason.code in _OF_A_RICHER_BASELINE and reason.facts.get("side") == "baseline"
        is_of_run = reason.code in _OF_THE_RUN and reason.facts.get("side") != "baseline"
        if reason.kind in ("agrees", "equal"):
            words = "A reference model agrees on the requests that it replayed."
            reasons.append(agrees("reference_agrees", words, source="reference"))
        elif reason.kind != "no_data" and not (is_richer or is_of_run):
            words = f"Against the reference: {reason.message}"
            facts = reason.facts | {"source": "reference"}
            reasons.append(reason.model_copy(update={"message": words, "facts": facts}))
    return reasons


def with_reference(
    report: Report, results: Sequence[SliceResult], findings: Sequence[AuditFinding], gates: Gates
) -> Report:
    """`results` are of the slices in the audit's time, and `findings` are those that are stored."""
    if not (results or findings):
        return report
    copies, report = report, report.model_copy(update={"culprits": [], "findings": []})
    reasons = [reason for result in results for reason in result.reasons]
    # The reference's culprits come first, since only it knows which copies are the wrong ones.
    judged: list[SliceResult | Report] = [*results, copies]
    for part in judged:
        named = {culprit.module for culprit in report.culprits}
        report.culprits += [each for each in part.culprits if each.module not in named]
        report.findings += [each for each in part.findings if not named.issuperset(each.modules)]
    faults = {r.code for r in [*report.reasons, *reasons] if r.kind == "fault"}
    for culprit in (finding.culprit for finding in findings):
        if faults.isdisjoint(culprit.signs) and all(
            culprit.module != c.module for c in report.culprits
        ):
            title = culprit.module or "the root module"
            words = f"An earlier audit found a fault in {title}."
            reasons.append(fault("earlier_finding", words, module=culprit.module))
            report.culprits.append(culprit)
            report.findings.append(
                Finding(title=title, modules=[culprit.module], explanation=culprit.explanation)
            )
    outputs = [result.output for result in results if result.output]
    # The reference settles what the copies left open: the caveat, and gates that they cannot judge.
    settled = {"no_reference"} if results else set()
    settled |= {"gate_undecided"} if outputs else set()
    own = [reason for reason in report.reasons if reason.code not in settled]
    failed = {gate.gate: gate for gate in report.gates if gate.status == "failed"}
    report = decided(report, [*reasons, *own])
    if outputs:
        report = with_gates(report.model_copy(update={"output": pooled(outputs)}), gates)
        report.gates = [failed.get(gate.gate, gate) for gate in report.gates]
    return decided(report, distinct(report.reasons))
