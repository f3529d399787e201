"""The verdict and its reason. A pass has to be earned."""

import numpy as np

from layerdiff_core.render.numbers import counted
from layerdiff_core.report import Coverage, Culprit, Finding, Verdict
from layerdiff_server.analysis.align.module_names import role
from layerdiff_server.analysis.blame import noise
from layerdiff_server.analysis.blame.evidence import Mark
from layerdiff_server.analysis.blame.expected import Expected
from layerdiff_server.analysis.blame.suspects import Blame
from layerdiff_server.analysis.health.scan import HealthScan
from layerdiff_server.analysis.medians import finite_median, row_medians
from layerdiff_server.analysis.report.compared import Compared
from layerdiff_server.analysis.report.coverage import why_no_pass
from layerdiff_server.analysis.report.divergence_points import changed_output
from layerdiff_server.analysis.report.explain import percent
from layerdiff_server.analysis.report.findings import every
from layerdiff_server.analysis.report.inputs import how_inputs_differ
from layerdiff_server.analysis.report.prompts import Prompts


def verdict_of(
    compared: Compared,
    coverage: Coverage,
    blame: Blame,
    culprits: list[Culprit],
    findings: list[Finding],
    health: HealthScan,
    is_accepted: bool,
) -> tuple[Verdict, str]:
    """With `is_accepted`, a noise run or a limit says how much error is allowed."""
    alignment = compared.alignment
    by_step = all(node.match.blocks[0].statistics_only for node in alignment.nodes)
    scope = counted(coverage.tokens_compared, "step" if by_step else "token")
    scope += " in " + counted(coverage.modules_compared, "module")
    if culprits:
        return "regression", f"{_who(culprits, findings, compared)} Compared {scope}."
    if blame.bad_inputs:
        return _bad_input(compared, blame)
    reason = why_no_pass(compared, coverage, blame.weights) or Prompts(alignment).why_no_pass()
    reason = reason or changed_output(compared, coverage.splits)
    if not (reason or is_accepted or blame.is_loop or compared.totals.all_identical):
        reason = _unexplained_drift(blame.judge.expected)
    if reason:
        return "inconclusive", f"No fault was found in {scope}, but {reason}."
    unmatched = coverage.tokens_candidate_only or coverage.modules_candidate_only
    if health.nonfinite and (unmatched or not compared.totals.all_identical):
        return "inconclusive", (
            f"No module adds error in {scope}, but the candidate has NaN or Inf at "
            f"{next(iter(health.nonfinite))}, where the baseline has them too or lacks the token."
        )
    if compared.totals.all_identical:
        return "identical", f"All compared rows are bit-identical: {scope}.{_left_out(coverage)}"
    return "within_noise", (
        f"No module adds more error than noise explains. Compared {scope}.{_left_out(coverage)}"
    )


def _who(culprits: list[Culprit], findings: list[Finding], compared: Compared) -> str:
    first, leading = culprits[0].module or "the root module", findings[0].modules
    if len(leading) == len(culprits) > 1 and (name := every(leading, compared)):
        return f"A fault in {name} adds error: {len(culprits)} modules, starting at {first}."
    words = f"{len(culprits)} modules add error, starting at {first}."
    if len(culprits) == 1:
        words = f"{first} adds error beyond rounding."
    if "may_repeat" in culprits[0].signs:
        part = role(first).rpartition("*.")[2] if not role(first).endswith("*") else "own code"
        words += f" Later layers' {part} could not be judged."
    return words


def _bad_input(compared: Compared, blame: Blame) -> tuple[Verdict, str]:
    fault, alignment = blame.bad_inputs[0], compared.alignment
    call = fault.node.site.call
    error = finite_median(compared.evidence.own[fault.node.site.id][fault.affected])
    size = f"about {percent(error)} off" if error else "not finite"
    if call.module:
        return "regression", (
            f"The input of {call.label} is {size}, so the fault is in a module before it that was "
            "not recorded. Record more modules to find it."
        )
    steps = compared.evidence.token_pairs["step"]
    first = int(steps[fault.affected].min(initial=steps.max()))
    how = (
        f"They first differ at step {first}."
        if first > steps.min()
        else how_inputs_differ(alignment.baseline, alignment.candidate)
    )
    words = (f"The model's inputs differ ({size}).", how, "Give both runs the same input.")
    return "inconclusive", " ".join(filter(None, words))


def _unexplained_drift(expected: Expected) -> str | None:
    """Modules that each stay under their limit can still add up to more than rounding does."""
    evidence = expected.evidence
    last = next((n for n in reversed(expected.nodes) if n.site.main and n.site.is_float), None)
    if last is None or last.site.width < noise.NARROW:
        return None
    floats = [node.site.id for node in expected.nodes if not node.is_choice]
    floors = np.nan_to_num(row_medians(evidence.floor[floats]))
    allowed = float(np.linalg.norm(floors))
    error = float(expected.error_medians[last.site.id])
    rerouted = (evidence.marks & int(Mark.EXCUSED)).any()  # every later token reads such a one
    if rerouted or not error > noise.OUTPUT_DRIFT * allowed:
        return None
    return (
        f"the output is about {percent(error)} off, and rounding in all layers adds up to "
        f"{percent(allowed)}. Many small faults, or a model that amplifies noise, do that"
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
