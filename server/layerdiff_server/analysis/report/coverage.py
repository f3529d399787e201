"""What a comparison rests on, and why it may not be enough."""

import re
from collections import Counter

from layerdiff_core.events import Unseen
from layerdiff_core.report import Coverage
from layerdiff_server.analysis.align.module_names import role
from layerdiff_server.analysis.align.own_weights import by_module
from layerdiff_server.analysis.measure.weights import WeightPair
from layerdiff_server.analysis.medians import finite_median
from layerdiff_server.analysis.read.run_index import RunIndex
from layerdiff_server.analysis.read.sites import CallInfo
from layerdiff_server.analysis.report.compared import Compared
from layerdiff_server.analysis.report.divergence_points import find_splits
from layerdiff_server.analysis.report.inputs import how_inputs_differ
from layerdiff_server.analysis.report.prompts import Prompts

_UNRELATED = 0.6  # independent tensors are about 1.4 apart, and 2-bit weights err by 0.4


def coverage_of(compared: Compared) -> Coverage:
    baseline, candidate, names = (
        compared.alignment.baseline,
        compared.alignment.candidate,
        compared.alignment.names,
    )
    used = [
        n
        for n in compared.alignment.nodes
        if n.site.is_output and compared.totals.has(n.site.call.label)
    ]
    ours = {node.site.call.label for node in used}
    theirs = {site.call.label for node in used for site in node.match.hypothesis.baseline}
    unmapped: dict[str, bool] = {}
    candidate_only: dict[str, bool] = {}
    for call in candidate.table.calls.values():
        others = names.counterparts(call)
        theirs.update(other.label for other in others)
        if call.label not in ours and (call.inputs or call.outputs or not call.children):
            (unmapped if others else candidate_only)[call.label] = True
    baseline_only = {
        call.label: True for call in baseline.table.calls.values() if call.label not in theirs
    }
    runs = (("baseline", baseline), ("candidate", candidate))
    return Coverage(
        tokens_compared=len(compared.totals.tokens),
        tokens_baseline_only=len(
            compared.alignment.baseline_occurrences.by_prefix.keys() - compared.totals.tokens
        ),
        tokens_candidate_only=len(
            compared.alignment.candidate_occurrences.by_prefix.keys() - compared.totals.tokens
        ),
        tokens_thinned=max(baseline.thinned, candidate.thinned),
        modules_compared=len(ours),
        modules_baseline_only=list(baseline_only),
        modules_candidate_only=[label for label in candidate_only if label not in unmapped],
        modules_unmapped=list(unmapped),
        frames_lost=baseline.frames_lost + candidate.frames_lost,
        losses=[f"The {side} lost {what}" for side, run in runs for what in _losses(run)],
        unseen=_unseen(baseline, candidate),
        splits=find_splits(compared),
    )


def why_incomparable(
    compared: Compared, coverage: Coverage, weights: list[WeightPair]
) -> str | None:
    """A reason why no verdict at all can be given."""
    baseline, candidate = compared.alignment.baseline, compared.alignment.candidate
    for side, run in (("baseline", baseline), ("candidate", candidate)):
        if not run.passes:
            return f"The {side} has no recorded rows. `layerdiff doctor` explains why."
    if reason := _why_different_models(compared, weights):
        return f"The runs are of different models: {reason}. Compare runs of one model."
    if compared.alignment.candidate_occurrences.paired_in_order and _inputs_are_unrelated(compared):
        how = how_inputs_differ(baseline, candidate)
        return (
            f"The runs were given unrelated inputs. {how}{' ' * bool(how)}Give both the same input."
        )
    if (
        not compared.alignment.baseline_occurrences.by_prefix.keys()
        & compared.alignment.candidate_occurrences.by_prefix.keys()
    ):
        if moved := Prompts(compared.alignment).misplaced():
            return f"The runs have no shared tokens: {moved}."
        if how := how_inputs_differ(baseline, candidate):
            return f"The runs have no shared tokens, since their inputs differ. {how}"
        return (
            "The runs have no shared tokens, so nothing was compared. Send both the same input, "
            "or make a baseline with `layerdiff replay`."
        )
    if not coverage.modules_compared:
        return (
            "No module could be matched between the runs, so nothing was compared. They may be "
            "different models; if only the names differ, give a module map."
        )
    if candidate.streams and _mismatched_widths(compared) > 0.1:
        expected = max(stream.world_size for stream in candidate.streams.values())
        if len(candidate.ranks) < expected:
            return (
                f"Only {len(candidate.ranks)} of the candidate's {expected} ranks have sent rows."
            )
    return None


def why_no_pass(compared: Compared, coverage: Coverage, weights: list[WeightPair]) -> str | None:
    """A reason why finding no fault proves too little."""
    baseline, candidate = compared.alignment.baseline, compared.alignment.candidate
    losses = baseline.losses + candidate.losses
    if coverage.frames_lost or any(loss.passes or loss.tensors for loss in losses):
        return "recorded data was lost, and a fault could be in it. Record the run again"
    covered, recorded = _share_covered(compared, coverage)
    if 2 * covered < recorded:
        return f"only {covered} of {recorded} recorded modules could be compared"
    described = max(map(_matrices, [candidate, baseline]), key=len)
    if coverage.unseen and 2 * covered < len(described):
        return f"the agent saw only {covered} of the model's {len(described)} modules with matrices"
    if not all(reached.all() for reached in compared.attribution.choices.reached.values()):
        stacks = (pair for pair in weights if pair.differs and len(pair.candidate.shape) == 3)
        if stack := next(stacks, None):
            return f"{stack.path} differs, and no token reached some of the experts. Send more text"
    if compared.totals.baseline_nonfinite_rows:
        return "the baseline has NaN or Inf where the candidate has none. Choose a sound baseline"
    if any(node.match.blocks[0].statistics_only for node in compared.alignment.nodes):
        return "statistics alone cannot show that two tensors are close. Import whole tensors"
    return None


def _share_covered(compared: Compared, coverage: Coverage) -> tuple[int, int]:
    """Modules with matrices are what counts, if the runs have any: not dropouts or containers."""
    alignment = compared.alignment
    used = [
        n.match.hypothesis
        for n in alignment.nodes
        if n.site.is_output and compared.totals.has(n.site.call.label)
    ]
    shares = []
    for run, sites in (
        (alignment.candidate, [h.candidate for h in used]),
        (alignment.baseline, [h.baseline for h in used]),
    ):
        # A stack of experts may see its rows in another order. Its parent then stands for it.
        matrices = _matrices(run, most_dimensions=2) or _matrices(run)
        seen = (
            c for c in run.table.calls.values() if c.outputs or not (c.children or c.key.ordinal)
        )
        calls = {(c.key.root, _shared(c)) for c in seen if (c.key.root, c.module) in matrices}
        matched = {(site.call.key.root, _shared(site.call)) for each in sites for site in each}
        shares.append((len(calls & matched), len(calls)))
    if any(total for _, total in shares):
        return min(shares, key=lambda share: share[0] / share[1] if share[1] else 1)
    one_sided = max(len(coverage.modules_baseline_only), len(coverage.modules_candidate_only))
    return coverage.modules_compared, coverage.modules_compared + one_sided + len(
        coverage.modules_unmapped
    ) // 4


def _shared(call: CallInfo) -> str:
    """A block's experts count as one, since few tokens reach all of them."""
    layer = re.match(r"\D*\d+", call.module)
    return layer[0] + role(call.module[layer.end() :]) if layer else call.module


def _matrices(run: RunIndex, most_dimensions: int = 8) -> set[tuple[str, str]]:
    return {
        key
        for key, weights in by_module(run).items()
        if any(1 < len(weight.shape) <= most_dimensions for weight in weights)
    }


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


def _unseen(baseline: RunIndex, candidate: RunIndex) -> list[str]:
    def where(event: Unseen) -> str:
        if event not in candidate.unseen:
            return "the baseline"
        return "both runs" if event in baseline.unseen else "the candidate"

    events = baseline.unseen + candidate.unseen
    return list(dict.fromkeys(f"In {where(e)}: {e.reason} {e.fix}".strip() for e in events))


def _losses(run: RunIndex) -> list[str]:
    counts: Counter[tuple[str, str]] = Counter()
    for loss in run.losses:
        for unit in ("frames", "passes", "tensors", "whole_tensors"):
            counts[unit.replace("_", " "), loss.reason] += getattr(loss, unit)
    missing = run.frames_lost - sum(loss.frames for loss in run.losses)
    counts["frames", "they never arrived"] += missing
    return [f"{n} {unit}: {reason.rstrip('.')}." for (unit, reason), n in counts.items() if n > 0]
