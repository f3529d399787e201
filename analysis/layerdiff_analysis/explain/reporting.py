"""Puts the report together, and has its verdict decided."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.align.inferred_names import as_map
from layerdiff_analysis.blame.attribute.suspects import Blame, BlameInput, Suspect, assign_blame
from layerdiff_analysis.blame.detect.detector import Detector
from layerdiff_analysis.blame.floors import Floor, PassedRuns, UserLimits
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.explain.affected import add_affected
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.explain.coverage import coverage_of
from layerdiff_analysis.explain.differences import differences
from layerdiff_analysis.explain.explain import culprit_of
from layerdiff_analysis.explain.findings import fold
from layerdiff_analysis.explain.floor_used import floor_used
from layerdiff_analysis.explain.grafted import add_causes, isolate_command, with_isolation
from layerdiff_analysis.explain.notes import notes_on
from layerdiff_analysis.explain.output import next_tokens_of, output_effect
from layerdiff_analysis.health.scan import HealthScan
from layerdiff_analysis.measure.weights import pair_weights
from layerdiff_analysis.medians import finite_median
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.sites import CallInfo
from layerdiff_analysis.verdict.audit import as_audit
from layerdiff_analysis.verdict.comparability import obstacle_to
from layerdiff_analysis.verdict.comparison import Case, Ending, comparison_reasons
from layerdiff_analysis.verdict.decision import decided
from layerdiff_analysis.verdict.excuses import unaccepted_weights
from layerdiff_analysis.verdict.gates import with_gates
from layerdiff_analysis.verdict.isolation import with_isolation_reasons
from layerdiff_analysis.verdict.requests import Requests
from layerdiff_core.models.report import CompareOptions, Culprit, Difference, Layer, Report, RunRef
from layerdiff_core.models.verdict import decide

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
    ending: Ending


def write_report(compared: Compared, health: HealthScan, terms: Terms) -> tuple[Report, Blame]:
    alignment, noise, options = compared.alignment, terms.noise, terms.options
    grafting = alignment.candidate.grafting
    weights = pair_weights(alignment.names, alignment.baseline, alignment.candidate)
    changes = differences(alignment, weights)
    coverage = coverage_of(compared)
    expected = Expected(alignment.nodes, compared.evidence, compared.model)
    accepted = Expected(noise.alignment.nodes, noise.evidence, noise.model) if noise else None
    floor, limits = Floor(accepted) if accepted else None, UserLimits(options.limits)
    requests, scored = Requests(alignment), next_tokens_of(compared)
    passed = [] if grafting else _controls(terms.passed, changes)
    obstacle = obstacle_to(compared, requests, coverage, weights, noise)
    blame = Blame(Detector(expected, None))
    if not obstacle:
        given = BlameInput(
            alignment.nodes,
            compared.evidence,
            unaccepted_weights(weights, noise),
            alignment.candidate.has_gradients,
            compared.observer.sums,
            _regrouped(compared),
            floor or (PassedRuns(passed) if passed else None),
            limits,
            terms.false_alarm_rate,
            grafting,
        )
        blame = assign_blame(given, expected)
        blame.suspects_found = _without_spoiled(blame, compared)
    culprits = _culprits(blame, compared) or ([] if obstacle else _thinned_nonfinite(health))
    findings = fold(culprits, compared)
    layers = _layers(compared, options, floor, blame, culprits)
    noise_run = _reference(noise.alignment.candidate) if noise else None
    hinted = [c.module for c in culprits if c.module and not compared.totals.is_exact(c.module)]
    report = Report(
        verdict=decide([]),
        summary="",
        baseline=_reference(alignment.baseline),
        candidate=_reference(alignment.candidate),
        noise=noise_run,
        culprits=culprits,
        findings=findings,
        layers=layers,
        coverage=coverage,
        output=output_effect(compared, scored)
        if options.gates.limits() or not options.audit
        else None,
        noise_output=output_effect(noise, next_tokens_of(noise)) if noise else None,
        inferred_map=as_map(alignment.inferred or {}),
        differences=changes,
        health=health.findings(),
        notes=notes_on(compared, culprits, blame, coverage),
        capture_hint=f"LAYERDIFF_FULL={','.join(hinted[:_MOST_HINTED])}" if hinted else None,
        isolate_command=isolate_command(alignment) if culprits else None,
    )
    if not (obstacle or compared.totals.all_identical):
        report.floor = floor_used(
            blame.detector, layers, noise_run.name if noise_run else None, passed
        )
    case = Case(
        report, compared, requests, scored, blame, health, limits, accepted, obstacle, terms.ending
    )
    if options.audit:
        report = as_audit(case, options.audit == "bitwise")
    else:
        report = decided(report, comparison_reasons(case))
    if grafting and not obstacle:
        report = with_isolation_reasons(with_isolation(report, grafting), grafting, expected)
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


def _without_spoiled(blame: Blame, compared: Compared) -> list[Suspect]:
    """A module is not blamed for tokens at which the baseline has NaN or Inf."""
    spoiled = compared.tokens.entries["spoiled"][compared.evidence.token_pairs["pair"]]
    if not spoiled.any() or compared.alignment.baseline is compared.alignment.candidate:
        return blame.suspects_found
    return [each for each in blame.suspects_found if (each.fault.affected & ~spoiled).any()]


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
    expected = blame.detector.expected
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
