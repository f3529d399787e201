"""The reasons for a verdict on a comparison. A pass has to be earned."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.blame.attribute.suspects import Blame
from layerdiff_analysis.blame.floors import UserLimits
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.explain.findings import every
from layerdiff_analysis.explain.grafted import new_quantization
from layerdiff_analysis.explain.inputs import how_inputs_differ
from layerdiff_analysis.explain.splits import generation_settings
from layerdiff_analysis.health.scan import HealthScan
from layerdiff_analysis.measure.next_tokens import NextTokens
from layerdiff_analysis.medians import finite_median
from layerdiff_analysis.verdict import excuses
from layerdiff_analysis.verdict.decision import agrees, doubt, equal, fault, no_data
from layerdiff_analysis.verdict.integrity import mishap_reasons, missing_requests
from layerdiff_analysis.verdict.logprobs import logprob_reason
from layerdiff_analysis.verdict.requests import Requests
from layerdiff_analysis.verdict.sufficiency import coverage_doubts, too_few_tokens
from layerdiff_core.models.report import Report
from layerdiff_core.models.verdict import Reason
from layerdiff_core.render.numbers import counted, error_percent

# What the caller knows of the candidate's processes that have not said goodbye.
Ending = Literal["unknown", "running", "ended"]


@dataclass(frozen=True, eq=False)
class Case:
    """All that the reasons are drawn from."""

    report: Report  # with no verdict yet
    compared: Compared
    requests: Requests
    scored: NextTokens
    blame: Blame
    health: HealthScan
    limits: UserLimits
    noise: Expected | None
    obstacle: Reason | None
    ending: Ending


def comparison_reasons(case: Case) -> list[Reason]:
    beside = [*run_reasons(case), *_unclean_end(case)]
    if case.obstacle:
        return [case.obstacle, *beside]
    if case.report.culprits:
        words = f"{_who(case)} Compared {_scope(case)}."
        alignment = case.compared.alignment
        if not alignment.candidate.grafting and (format := new_quantization(alignment)):
            words += (
                f" The candidate is quantized ({format}). To see whether that explains the error, "
                "run `layerdiff isolate --expect quantization`."
            )
        return [fault("culprit", words, module=case.report.culprits[0].module), *beside]
    baseline, candidate = case.compared.alignment.baseline, case.compared.alignment.candidate
    if candidate.streams.keys() <= baseline.streams.keys():
        words = (
            "The candidate is the baseline itself, or a copy of it. Record a new run to compare."
        )
        return [no_data("same_run", words), *beside]
    beside += [*case.requests.mismatches(), *_changed_output(case), *_nonfinite(case)]
    scope, left_out = _scope(case), _left_out(case)
    if case.compared.totals.all_identical:
        words = f"All compared rows are bit-identical: {scope}.{left_out}"
        return [*beside, *earned(case, equal("identical", words, scope=scope))]
    words = f"No module adds more error than noise explains. Compared {scope}.{left_out}"
    return [*beside, *earned(case, agrees("within_noise", words, scope=scope))]


def earned(case: Case, evidence: Reason) -> Iterator[Reason]:
    """With no culprit: the evidence for a pass if it is enough, and all that speaks against it."""
    compared, blame = case.compared, case.blame
    if compared.totals.baseline_nonfinite_rows and not case.report.is_audit:
        words = "The baseline has NaN or Inf where the candidate has none. Choose a sound baseline."
        yield doubt("baseline_nonfinite", words)
        return
    if blame.bad_inputs:
        yield _bad_input(compared, blame)
        return
    # Grafting changes the log-probabilities, and `isolate` judges the output by itself.
    is_grafted = compared.alignment.candidate.grafting is not None
    moved = None if is_grafted else logprob_reason(compared, case.scored)
    if lack := too_few_tokens(compared, case.requests, case.scored):
        yield lack
        yield from [moved] if moved and moved.kind != "agrees" else []
        return
    yield from coverage_doubts(compared, case.report.coverage, blame.weights, case.scored)
    if not (is_grafted or compared.totals.all_identical):
        expected = blame.detector.expected
        drift = excuses.unexplained_drift(expected, case.limits, case.noise, blame.is_loop)
        gain = case.noise and excuses.gain_beyond_noise_run(expected, case.noise, case.limits)
        yield from filter(None, (drift, gain))
    if moved and moved.kind == "agrees":
        if evidence.kind == "equal":  # the rows are equal, and the run as a whole is not
            words = f"{evidence.message} {moved.message}"
            evidence = agrees(moved.code, words, **evidence.facts)
    elif moved:
        yield moved
    yield evidence


def run_reasons(case: Case) -> Iterator[Reason]:
    """What each run reports of itself."""
    baseline, candidate = case.compared.alignment.baseline, case.compared.alignment.candidate
    runs = {"candidate": candidate, "baseline": baseline}
    if baseline is candidate:
        runs = {"run": candidate}
    for side, run in runs.items():
        before = baseline.mishaps.raised if side == "candidate" else None
        yield from mishap_reasons(run.mishaps, side, before)
        if run.frames_lost and not run.mishaps.has_losses:
            yield doubt(
                "frames_missing",
                f"The {side} lost {counted(run.frames_lost, 'frame')}, and a fault could be in "
                "what is missing. Upload what is still spooled, or record the run again.",
                side=side,
                provisional=True,
            )


def _unclean_end(case: Case) -> Iterator[Reason]:
    """A process that is killed loses its last requests, and cannot say so."""
    run = case.compared.alignment.candidate
    ranks = {stream.rank for stream in run.streams.values()}
    is_whole = all(len(ranks) >= stream.world_size for stream in run.streams.values())
    ending = case.ending if run.open_streams else "ended"
    if (ending == "ended" and is_whole) or not (lacking := case.requests.lacking()):
        return
    facts = {"requests": list(lacking), "provisional": True}
    if ending == "running":
        yield missing_requests("no_data", facts | {"caveat": True})
    else:
        yield missing_requests("doubt", facts)


def _changed_output(case: Case) -> Iterator[Reason]:
    split = next((s for s in case.report.coverage.splits if s.greedy and not s.near_tie), None)
    if split is None:
        return
    alignment = case.compared.alignment
    theirs, ours = map(generation_settings, (alignment.baseline, alignment.candidate))
    changed = [
        f"{key} is {ours.get(key)}, and was {theirs.get(key)}"
        for key in sorted({*theirs, *ours})
        if theirs and ours and theirs.get(key) != ours.get(key)
    ]
    cause = "; ".join(changed) or "compare the logits processors and the generation settings"
    words = f"The greedy output changed at position {split.position} with no near tie: {cause}."
    yield doubt("greedy_output_changed", words, position=split.position)


def _nonfinite(case: Case) -> Iterator[Reason]:
    for module in list(case.health.nonfinite)[:1]:
        yield doubt(
            "nonfinite",
            f"The candidate has NaN or Inf at {module or 'the root module'}, where the baseline "
            "has them too or lacks the token.",
            module=module,
        )


def _who(case: Case) -> str:
    culprits, leading = case.report.culprits, case.report.findings[0].modules
    first = culprits[0].module or "the root module"
    if len(leading) == len(culprits) > 1 and (name := every(leading, case.compared)):
        return f"A fault in {name} adds error: {len(culprits)} modules, starting at {first}."
    words = f"{len(culprits)} modules add error, starting at {first}."
    if len(culprits) == 1:
        words = f"{first} adds error beyond rounding."
    if "may_repeat" in culprits[0].signs:
        part = role(first).rpartition("*.")[2] if not role(first).endswith("*") else "own code"
        words += f" Later layers' {part} could not be judged."
    return words


def _bad_input(compared: Compared, blame: Blame) -> Reason:
    bad, alignment = blame.bad_inputs[0], compared.alignment
    call = bad.node.site.call
    error = finite_median(compared.evidence.own[bad.node.site.id][bad.affected])
    size = f"about {error_percent(error)} off" if error else "not finite"
    if call.module:
        return fault(
            "unrecorded_fault",
            f"The input of {call.label} is {size}, so the fault is in a module before it that was "
            "not recorded. Record more modules to find it.",
            module=call.label,
        )
    steps = compared.evidence.token_pairs["step"]
    first = int(steps[bad.affected].min(initial=steps.max()))
    how = (
        f"They first differ at step {first}."
        if first > steps.min()
        else how_inputs_differ(alignment.baseline, alignment.candidate)
    )
    words = (f"The model's inputs differ ({size}).", how, "Give both runs the same input.")
    return doubt("inputs_differ", " ".join(filter(None, words)))


def _scope(case: Case) -> str:
    coverage, nodes = case.report.coverage, case.compared.alignment.nodes
    unit = "step" if all(node.match.blocks[0].statistics_only for node in nodes) else "token"
    modules = counted(coverage.modules_compared, "module")
    return f"{counted(coverage.tokens_compared, unit)} in {modules}"


def _left_out(case: Case) -> str:
    """What a reader of a pass must not overlook."""
    words, coverage = "", case.report.coverage
    if one_sided := coverage.modules_baseline_only + coverage.modules_candidate_only:
        more = f" and {len(one_sided) - 1} more" if len(one_sided) > 1 else ""
        words += f" In one run only, and not compared: {one_sided[0] or 'the root'}{more}."
    if coverage.splits:
        words += f" The tokens part ways at position {coverage.splits[0].position}."
    return words
