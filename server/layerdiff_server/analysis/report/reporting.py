"""The verdict, and the report around it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff_core.report import (
    CompareOptions,
    Culprit,
    Difference,
    Layer,
    Report,
    RunRef,
    Verdict,
)
from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.align.inferred_names import as_map
from layerdiff_server.analysis.blame.expected import Expected
from layerdiff_server.analysis.blame.floors import Floor, PassedRuns, UserLimits
from layerdiff_server.analysis.blame.judge import Judge
from layerdiff_server.analysis.blame.suspects import Blame, BlameInput, assign_blame
from layerdiff_server.analysis.health.scan import HealthScan
from layerdiff_server.analysis.measure.weights import WeightPair, pair_weights
from layerdiff_server.analysis.medians import finite_median
from layerdiff_server.analysis.read.run_index import RunIndex
from layerdiff_server.analysis.read.sites import CallInfo
from layerdiff_server.analysis.report.affected import add_affected
from layerdiff_server.analysis.report.audit import as_audit
from layerdiff_server.analysis.report.compared import Compared
from layerdiff_server.analysis.report.coverage import coverage_of, why_incomparable
from layerdiff_server.analysis.report.differences import differences
from layerdiff_server.analysis.report.explain import culprit_of
from layerdiff_server.analysis.report.findings import fold
from layerdiff_server.analysis.report.floor_used import floor_used
from layerdiff_server.analysis.report.grafted import (
    add_causes,
    isolate_command,
    why_not_comparable,
    with_isolation,
)
from layerdiff_server.analysis.report.notes import notes_on
from layerdiff_server.analysis.report.output import output_effect, with_gates
from layerdiff_server.analysis.report.verdict import verdict_of

# Rounding builds up through a model to about this many steps.
_NOISE_STEPS = 10
_MOST_HINTED = 4
_MOST_TRIGGERS = 8


@dataclass(frozen=True)
class Terms:
    """What a candidate is held to."""

    options: CompareOptions
    noise: Compared | None
    passed: Sequence[Report]  # of other runs against the same baseline
    false_alarm_rate: float


def write_report(compared: Compared, health: HealthScan, terms: Terms) -> tuple[Report, Blame]:
    alignment, noise, options = compared.alignment, terms.noise, terms.options
    grafting = alignment.candidate.grafting
    weights = pair_weights(alignment.names, alignment.baseline, alignment.candidate)
    changes = differences(alignment, weights)
    coverage = coverage_of(compared)
    expected = Expected(alignment.nodes, compared.evidence)
    floor = Floor(Expected(noise.alignment.nodes, noise.evidence)) if noise else None
    passed = [] if grafting else _controls(terms.passed, changes)
    obstacle = why_not_comparable(alignment) or why_incomparable(compared, coverage, weights)
    if noise and not noise.totals.tokens and not obstacle:
        obstacle = "The noise run shares no tokens with the baseline. Record it on the same input."
    blame = Blame(Judge(expected, None))
    if not obstacle:
        given = BlameInput(
            alignment.nodes,
            compared.evidence,
            _unaccepted(weights, noise),
            alignment.candidate.has_gradients,
            compared.attribution.sums,
            _regrouped(compared),
            floor or (PassedRuns(passed) if passed else None),
            UserLimits(options.limits),
            terms.false_alarm_rate,
            grafting,
        )
        blame = assign_blame(given, expected)
    culprits = _culprits(blame, compared) or ([] if obstacle else _thinned_nonfinite(health))
    findings = fold(culprits, compared)
    layers = _layers(compared, options, floor, blame, culprits)
    verdict: Verdict = "inconclusive"
    summary = obstacle or ""
    if not (obstacle or options.audit):
        is_accepted = bool(noise or options.limits or grafting)
        verdict, summary = verdict_of(
            compared, coverage, blame, culprits, findings, health, is_accepted
        )
    noise_run = _reference(noise.alignment.candidate) if noise else None
    hinted = [c.module for c in culprits if c.module and not compared.totals.is_exact(c.module)]
    report = Report(
        verdict=verdict,
        summary=summary,
        baseline=_reference(alignment.baseline),
        candidate=_reference(alignment.candidate),
        noise=noise_run,
        culprits=culprits,
        findings=findings,
        layers=layers,
        coverage=coverage,
        output=None if options.audit else output_effect(compared),
        noise_output=output_effect(noise) if noise else None,
        inferred_map=as_map(alignment.inferred or {}),
        differences=changes,
        health=health.findings(),
        notes=notes_on(compared, culprits, blame, coverage),
        capture_hint=f"LAYERDIFF_FULL={','.join(hinted[:_MOST_HINTED])}" if hinted else None,
        isolate_command=isolate_command(alignment) if culprits else None,
    )
    if not (obstacle or compared.totals.all_identical):
        report.floor = floor_used(
            blame.judge, layers, noise_run.name if noise_run else None, passed
        )
    if options.audit:
        return as_audit(report, compared, health, options.audit == "bitwise"), blame
    if grafting and not obstacle:
        report = with_isolation(report, grafting)
    return with_gates(report, options.gates), blame


def _culprits(blame: Blame, compared: Compared) -> list[Culprit]:
    found: dict[str, Culprit] = {}
    for suspect in blame.suspects_found:
        culprit = culprit_of(suspect, compared)
        if found.setdefault(culprit.module, culprit) is culprit:
            add_affected(culprit, suspect, compared, find_rule=len(found) <= _MOST_TRIGGERS)
            if grafting := compared.alignment.candidate.grafting:
                add_causes(culprit, grafting)
    return list(found.values())


def _controls(passed: Sequence[Report], changes: list[Difference]) -> list[Report]:
    """Only a run that differs from the baseline in the same ways shows this one's noise."""
    return [report for report in passed if report.differences == changes]


def _regrouped(compared: Compared) -> set[CallInfo]:
    names, found = compared.alignment.names, set()
    for call in compared.alignment.candidate.table.calls.values():
        for other in names.counterparts(call)[:1] if call.children else ():
            theirs = [names.counterparts(child) for child in call.children]
            if not all(theirs) or set(other.children) - {each for own in theirs for each in own}:
                found.add(call)
    return found


def _unaccepted(weights: list[WeightPair], noise: Compared | None) -> list[WeightPair]:
    """Without the changes that the known-good run has too."""
    if noise is None:
        return weights
    accepted = {
        p.path: p.rel_l2 or 0
        for p in pair_weights(
            noise.alignment.names, noise.alignment.baseline, noise.alignment.candidate
        )
    }
    return [pair for pair in weights if (pair.rel_l2 or 0) > 2 * accepted.get(pair.path, 0)]


def _thinned_nonfinite(health: HealthScan) -> list[Culprit]:
    """Thinned tokens are not compared, but they are still watched."""
    return [
        Culprit(
            module=module,
            first_position=finding.position,
            explanation="The first NaN or Inf appears here, in a token that thinning left out.",
            signs=["nonfinite"],
            rank=finding.rank,
        )
        for module, finding in health.nonfinite.items()
        if module in health.nonfinite_in_thinned
    ][:1]


def _layers(
    compared: Compared,
    options: CompareOptions,
    floor: Floor | None,
    blame: Blame,
    culprits: list[Culprit],
) -> list[Layer]:
    expected = blame.judge.expected
    shown: dict[str, list[MatchedTensor]] = {}
    gains: dict[str, float | None] = {}
    smallest: dict[str, float] = {}
    for node in compared.alignment.nodes:
        if node.site.main and compared.totals.has(node.site.call.label):
            shown.setdefault(node.site.call.label, []).append(node)
        if node.owner and not node.is_choice and expected.gain_medians[node.site.id] >= 0:
            label = node.owner.label
            gains[label] = max(float(expected.gain_medians[node.site.id]), gains.get(label) or 0)
            if node in blame.scores and np.isfinite(blame.scores[node].smallest):
                smallest[label] = max(blame.scores[node].smallest, smallest.get(label, 0))
    gains |= {culprit.module: culprit.gain for culprit in culprits}
    layers = []
    for label, nodes in shown.items():
        measured = floor.at(nodes[0]) if floor else None
        errors = expected.error_medians[[node.site.id for node in nodes]]
        layer = compared.totals.layer(
            nodes[0],
            options.classes,
            median_row_rel_l2=finite_median(errors),
            noise_rel_l2=measured.typical if measured else _NOISE_STEPS * nodes[0].unit_roundoff,
            gain=gains.get(label),
            smallest_fault=smallest.get(label),
        )
        layers.append(layer)
    return layers


def _reference(run: RunIndex) -> RunRef:
    info = run.source.info
    return RunRef(id=info.id, name=info.name, project=info.project, git=info.git)
