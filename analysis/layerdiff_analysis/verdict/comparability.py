"""Whether two runs can be compared at all. If they cannot, no module is blamed."""

import numpy as np

from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.explain.inputs import how_inputs_differ
from layerdiff_analysis.measure.weights import WeightPair
from layerdiff_analysis.medians import finite_median
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.verdict.decision import doubt, no_data
from layerdiff_analysis.verdict.requests import Requests
from layerdiff_core.models.report import Coverage
from layerdiff_core.models.verdict import Reason

# The codes with which runs that have rows cannot be compared at all.
OBSTACLES = frozenset(
    {"grafted_run", "different_models", "unrelated_inputs", "no_modules", "ranks_missing"}
)
_UNRELATED = 0.6  # independent tensors are about 1.4 apart, and 2-bit weights err by 0.4


def obstacle_to(
    compared: Compared,
    requests: Requests,
    coverage: Coverage,
    weights: list[WeightPair],
    noise: Compared | None,
) -> Reason | None:
    alignment = compared.alignment
    baseline, candidate = alignment.baseline, alignment.candidate
    ours, theirs = candidate.grafting, baseline.grafting
    if theirs or (ours and ours.baseline != baseline.source.info.id):
        words = "A run that `isolate` grafted can only be the candidate against its own baseline."
        return doubt("grafted_run", words)
    for side, run in (("candidate", candidate), ("baseline", baseline)):
        if not any(ref.tensors_seen.any() for ref in run.passes):
            words = f"The {side} has no recorded rows. `layerdiff doctor` explains why."
            return no_data("no_rows", words, side=side)
    if baseline is candidate:
        return None
    if why := _why_different_models(compared, weights):
        words = f"The runs are of different models: {why}. Compare runs of one model."
        return doubt("different_models", words)
    if found := _other_inputs(compared, requests):
        return found
    if not coverage.modules_compared:
        return doubt(
            "no_modules",
            "No module could be matched between the runs, so nothing was compared. They may be "
            "different models; if only the names differ, give a module map.",
        )
    expected = max(stream.world_size for stream in candidate.streams.values())
    if len(candidate.ranks) < expected and _mismatched_widths(compared) > 0.1:
        words = f"Only {len(candidate.ranks)} of the candidate's {expected} ranks have sent rows."
        return doubt("ranks_missing", words, provisional=True)
    if noise and not noise.totals.tokens:
        words = "The noise run shares no tokens with the baseline. Record it on the same input."
        return doubt("noise_unrelated", words)
    return None


def _other_inputs(compared: Compared, requests: Requests) -> Reason | None:
    alignment = compared.alignment
    ours, theirs = alignment.candidate_occurrences, alignment.baseline_occurrences
    is_unrelated = ours.paired_in_order and _inputs_are_unrelated(compared)
    if not is_unrelated and len(np.intersect1d(theirs.prefixes, ours.prefixes)):
        return None
    how = how_inputs_differ(alignment.baseline, alignment.candidate)
    if is_unrelated:
        words = ("The runs were given unrelated inputs.", how, "Give both the same input.")
        return no_data("unrelated_inputs", " ".join(filter(None, words)))
    if moved := requests.misplaced():
        return doubt("prompt_misplaced", f"The runs have no shared tokens: {moved}.")
    if how:
        words_on_inputs = f"The runs have no shared tokens, since their inputs differ. {how}"
        return no_data("no_shared_tokens", words_on_inputs)
    return no_data(
        "no_shared_tokens",
        "The runs have no shared tokens, so nothing was compared. Send both the same input, "
        "or make a baseline with `layerdiff replay`.",
    )


def _why_different_models(compared: Compared, weights: list[WeightPair]) -> str | None:
    baseline, candidate = compared.alignment.baseline, compared.alignment.candidate
    names, calls = compared.alignment.names, candidate.table.calls.values()
    nothing_named = not any(names.counterparts(call) for call in calls if call.module)
    if nothing_named and _roots(baseline) != _roots(candidate):
        return (
            f"{_roots(baseline)} and {_roots(candidate)} have no module name in common "
            "(if they are one model, give a module map)"
        )
    kinds = [_model_types(run) for run in (baseline, candidate)]
    if all(kinds) and not kinds[0] & kinds[1] and not compared.totals.tokens:
        return f"one is {min(kinds[0])} and the other {min(kinds[1])}"
    if len(baseline.ranks) == len(candidate.ranks) == 1 and _mismatched_widths(compared) > 0.5:
        expected = max(stream.world_size for stream in candidate.streams.values())
        if expected == 1:
            return "most modules of the same name have different widths"
    matrices = [w for w in weights if w.rel_l2 is not None and len(w.candidate.shape) > 1]
    unrelated = sum((w.rel_l2 or 0) > _UNRELATED and not w.same_values for w in matrices)
    if unrelated > 1 and unrelated > 0.7 * len(matrices):
        return f"{unrelated} of {len(matrices)} weight matrices are unrelated"
    # Quantization spares the norms' weights. Training does not.
    sources = [{model.source for model in run.models.values()} for run in (baseline, candidate)]
    if sources[0] != sources[1] and sum(w.differs for w in weights) > max(0.9 * len(weights), 4):
        return "they come from different checkpoints, and nearly all weights differ"
    if compared.totals.tokens and not weights and baseline.models and candidate.models:
        sizes = [len(run.table.calls) for run in (baseline, candidate)]
        matched = {node.site.call for node in compared.alignment.nodes}
        if 4 * len(matched) < min(sizes):
            return f"{_roots(baseline)} and {_roots(candidate)} have few modules in common"
    return None


def _inputs_are_unrelated(compared: Compared) -> bool:
    first = next((node for node in compared.alignment.nodes if node.site.is_float), None)
    if first is None or first.owner is not None:
        return False
    return (finite_median(compared.evidence.error[first.site.id]) or 0) > _UNRELATED


def _mismatched_widths(compared: Compared) -> float:
    """The share of same-named modules whose outputs have other widths and found no match."""
    matched = {node.site.call for node in compared.alignment.nodes if node.site.main}
    outcomes = [
        call not in matched and call.outputs[0].width != other.outputs[0].width
        for call in compared.alignment.candidate.table.calls.values()
        for other in compared.alignment.names.counterparts(call)[:1]
        if call.outputs and other.outputs
    ]
    return sum(outcomes) / max(len(outcomes), 1)


def _model_types(run: RunIndex) -> set[str]:
    return {str(kind) for model in run.models.values() if (kind := model.config.get("model_type"))}


def _roots(run: RunIndex) -> str:
    return " + ".join(sorted({ref.root or "dumps" for ref in run.passes}))
