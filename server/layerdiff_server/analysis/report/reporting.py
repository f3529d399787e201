"""The verdict, and the report around it."""

import numpy as np

from layerdiff_core.report import CompareOptions, Coverage, Culprit, Layer, Report, RunRef, Verdict
from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame.accepted import NoiseProfile, UserLimits
from layerdiff_server.analysis.blame.suspects import Blame, BlameInput, assign_blame
from layerdiff_server.analysis.health.scan import HealthScan
from layerdiff_server.analysis.measure.weights import WeightPair, pair_weights
from layerdiff_server.analysis.medians import finite_median
from layerdiff_server.analysis.read.run_index import RunIndex
from layerdiff_server.analysis.report.compared import Compared
from layerdiff_server.analysis.report.coverage import coverage_of, why_incomparable, why_no_pass
from layerdiff_server.analysis.report.differences import differences
from layerdiff_server.analysis.report.explain import culprit_of, percent
from layerdiff_server.analysis.report.findings import fold
from layerdiff_server.analysis.report.notes import notes_on

# Rounding builds up through a model to about this many steps.
_NOISE_STEPS = 10
_MOST_HINTED = 4


def write_report(
    compared: Compared,
    noise: Compared | None,
    health: HealthScan,
    options: CompareOptions,
    limits: UserLimits,
) -> Report:
    weights = pair_weights(
        compared.alignment.names, compared.alignment.baseline, compared.alignment.candidate
    )
    coverage = coverage_of(compared)
    profile = NoiseProfile(noise.alignment.nodes, noise.evidence) if noise else None
    obstacle = why_incomparable(compared, coverage, weights)
    if noise and not noise.totals.tokens and not obstacle:
        obstacle = "The noise run shares no tokens with the baseline. Record it on the same input."
    blame = Blame([], [])
    if not obstacle:
        alignment = compared.alignment
        given = BlameInput(
            alignment.nodes,
            compared.evidence,
            _unaccepted(weights, noise),
            alignment.candidate.has_gradients,
        )
        blame = assign_blame(given, profile, limits)
    listed = [culprit_of(suspect, compared) for suspect in blame.suspects_found]
    if not listed and not obstacle:
        listed = _thinned_nonfinite(health)
    culprits = list({culprit.module: culprit for culprit in reversed(listed)}.values())[::-1]
    verdict, summary = _verdict(compared, coverage, obstacle, blame, culprits, health)
    hinted = [culprit.module for culprit in culprits if culprit.module][:_MOST_HINTED]
    return Report(
        verdict=verdict,
        summary=summary,
        baseline=_reference(compared.alignment.baseline),
        candidate=_reference(compared.alignment.candidate),
        noise=_reference(noise.alignment.candidate) if noise else None,
        culprits=culprits,
        findings=fold(culprits),
        layers=_layers(compared, options, profile),
        coverage=coverage,
        output=compared.totals.output_effect(),
        differences=differences(compared.alignment, weights),
        health=health.findings(),
        notes=notes_on(compared, culprits),
        capture_hint=f"LAYERDIFF_FULL={','.join(hinted)}" if hinted else None,
    )


def _verdict(
    compared: Compared,
    coverage: Coverage,
    obstacle: str | None,
    blame: Blame,
    culprits: list[Culprit],
    health: HealthScan,
) -> tuple[Verdict, str]:
    if obstacle:
        return "inconclusive", obstacle
    by_step = all(node.match.blocks[0].statistics_only for node in compared.alignment.nodes)
    scope = _count(coverage.tokens_compared, "step" if by_step else "token")
    scope += " in " + _count(coverage.modules_compared, "module")
    if culprits:
        first = culprits[0].module or "the root module"
        if len(culprits) == 1:
            return "regression", f"{first} adds error beyond rounding. Compared {scope}."
        return (
            "regression",
            f"{len(culprits)} modules add error, starting at {first}. Compared {scope}.",
        )
    if blame.bad_inputs:
        fault = blame.bad_inputs[0]
        call = fault.node.site.call
        error = finite_median(compared.evidence.own[fault.node.site.id][fault.affected])
        size = f"about {percent(error)} off" if error else "not finite"
        if not call.module:
            return (
                "inconclusive",
                f"The model's inputs differ ({size}). Give both runs the same input.",
            )
        return "regression", (
            f"The input of {call.label} is {size}, so the fault is in a module before it that was "
            "not recorded. Record more modules to find it."
        )
    if reason := why_no_pass(compared, coverage):
        return "inconclusive", f"No fault was found in {scope}, but {reason}."
    if compared.totals.all_identical:
        return "identical", f"All compared rows are bit-identical: {scope}.{_left_out(coverage)}"
    if health.nonfinite:
        return "inconclusive", (
            f"No module adds error in {scope}, but the candidate has NaN or Inf at "
            f"{next(iter(health.nonfinite))}, where the baseline has them too or lacks the token."
        )
    return "within_noise", (
        f"No module adds more error than noise explains. Compared {scope}.{_left_out(coverage)}"
    )


def _left_out(coverage: Coverage) -> str:
    """What a reader of a pass must not overlook."""
    words = ""
    if one_sided := coverage.modules_baseline_only + coverage.modules_candidate_only:
        more = f" and {len(one_sided) - 1} more" if len(one_sided) > 1 else ""
        words += f" In one run only, and not compared: {one_sided[0] or 'the root'}{more}."
    if coverage.splits:
        words += f" The tokens part ways at position {coverage.splits[0].position}."
    return words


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
    compared: Compared, options: CompareOptions, profile: NoiseProfile | None
) -> list[Layer]:
    evidence = compared.evidence
    fair = evidence.token_pairs["fair"]
    medians, gains = _row_medians(evidence.error[:, fair]), _row_medians(evidence.gains()[:, fair])
    shown: dict[str, list[MatchedTensor]] = {}
    own_gains: dict[str, float] = {}
    for node in compared.alignment.nodes:
        if node.site.main and compared.totals.has(node.site.call.label):
            shown.setdefault(node.site.call.label, []).append(node)
        if node.owner and gains[node.site.id] >= own_gains.get(node.owner.label, 0):
            own_gains[node.owner.label] = gains[node.site.id]
    layers = []
    for label, nodes in shown.items():
        measured = profile.at(nodes[0]) if profile else None
        layer = compared.totals.layer(
            nodes[0],
            options.classes,
            median_row_rel_l2=finite_median(np.array([medians[node.site.id] for node in nodes])),
            noise_rel_l2=measured.typical if measured else _NOISE_STEPS * nodes[0].unit_roundoff,
            gain=own_gains.get(label),
        )
        layers.append(layer)
    return layers


def _row_medians(matrix: np.ndarray[tuple[int, ...], np.dtype[np.float32]]) -> list[float]:
    finite = np.isfinite(matrix)
    ordered = np.sort(np.where(finite, matrix, np.nan), axis=1)
    if not ordered.shape[1]:
        return [np.nan] * len(matrix)
    medians: list[float] = ordered[np.arange(len(matrix)), finite.sum(axis=1) // 2].tolist()
    return medians


def _reference(run: RunIndex) -> RunRef:
    info = run.source.info
    return RunRef(id=info.id, name=info.name, project=info.project)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
