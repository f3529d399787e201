"""From a plain comparison's matching to the grafts, and from the answers to each module's error."""

import math
from collections import Counter
from collections.abc import Container
from statistics import median, median_low

from layerdiff.tools.isolation.task import Answer, Graft
from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.align.own_weights import by_module
from layerdiff_analysis.blame.observe.choices import chooses
from layerdiff_core.models.isolation import ModuleResult
from layerdiff_core.render.numbers import counted

# A layer's error over its format's, and that over the usual layer's.
_POOLED_MARGIN, _ROW_MARGIN = 1.7, 4.0
_MOST_USUAL = 1.6  # a larger excess in every layer is a shared fault, and not the format


def plan_grafts(nodes: list[MatchedTensor]) -> dict[str, Graft]:
    """Wrong positions are left wrong, so that their reader shows it. Reordered rows stay too."""
    grafts = {}
    for node in nodes:
        hypothesis, site = node.match.hypothesis, node.site
        if node.owner is None or site.call.key.kind != "module":
            continue
        if node.match.is_reordered or (node.is_choice and not chooses(node)):
            continue
        ours, is_sum = hypothesis.candidate, hypothesis.how == "sum"
        grafts[site.key] = Graft(
            owner=node.owner.label,
            baseline=[each.key for each in hypothesis.baseline],
            adds=is_sum and len(hypothesis.baseline) > 1,
            start=0 if is_sum else sum(each.width for each in ours[: ours.index(site)]),
            width=site.width,
            plus=ours[1].key if is_sum and len(ours) > 1 else None,
            modules=[each.call.module for each in hypothesis.baseline]
            * (site.main and node.from_leaf and len(ours) == 1),
        )
    return grafts


def module_results(
    grafts: dict[str, Graft], answer: Answer, unchanged: Container[str] = ()
) -> dict[str, ModuleResult]:
    """The `unchanged` modules have the baseline's own weights, so no format explains anything."""
    results: dict[str, ModuleResult] = {}
    ratios: dict[str, tuple[float, float]] = {}
    # Bytes may hold fewer bits by design. A layer that uses fewer than most wastes its range.
    usual_bits = median_low([p.bits_used for p in answer.predicted.values() if p.bits_used] or [0])
    for key, (error, size, _, _) in answer.errors.items():
        owner = grafts[key].owner
        result = results.setdefault(owner, ModuleResult(own_error=0.0))
        result.own_error = max(result.own_error or 0.0, math.sqrt(error / size) if size else 0.0)
        predicted = answer.predicted.get(owner)
        if grafts[key].modules and predicted and size and error and owner not in unchanged:
            wasted = 2 ** max(usual_bits - (predicted.bits_used or usual_bits) - 1, 0)
            result.format_error = math.sqrt(predicted.squared_error / size) / wasted
            pooled = math.sqrt(error / predicted.with_dtype)
            ratios[owner] = pooled * wasted, predicted.worst_row * wasted
    usual = min(max(median(r for r, _ in ratios.values()), 0.8), _MOST_USUAL) if ratios else 1
    for owner, (pooled, row) in ratios.items():
        results[owner].accepted = pooled <= _POOLED_MARGIN * usual and row <= _ROW_MARGIN * usual
    return results


def unchanged_modules(alignment: Alignment) -> set[str]:
    """Those whose stored weights are the same on both sides, and that round no activations."""
    ours, theirs, found = by_module(alignment.candidate), by_module(alignment.baseline), set()
    for (root, path), weights in ours.items():
        model = alignment.candidate.model(root)
        for key in alignment.names.paths(root, path)[:1]:
            is_same = {w.hash for w in weights} == {w.hash for w in theirs.get(key, ())}
            # A library may round plain weights as it runs, or hide them in a tensor subclass.
            is_packed = any("int" in w.dtype or "float8" in w.dtype for w in weights)
            if is_same and is_packed and model and path not in model.input_rounding:
                found.add(path)
    return found


def smoothed_norms(
    nodes: list[MatchedTensor], results: dict[str, ModuleResult], culprits: Container[str]
) -> dict[MatchedTensor, list[str]]:
    """The faulty norms whose readers are all faulty quantized layers, each with those readers.

    SmoothQuant moves a gain for each channel from a norm into the layers that read it.
    """
    found = {}
    for node in nodes:
        if node.code_kind == "scaling" and node.site.main and node.site.call.label in culprits:
            twins = (twin.call for twin in node.site.twins if not twin.is_output)
            readers = [call.label for call in twins if not call.children]
            if readers and all(
                r in culprits and r in results and results[r].format_error for r in readers
            ):
                found[node] = readers
    return found


def format_notes(answer: Answer, results: dict[str, ModuleResult]) -> list[str]:
    counts = Counter(p.format for path, p in answer.predicted.items() if path in results)
    return [f"{counted(n, 'module')} judged as {format}." for format, n in counts.most_common()]


def worst_row(grafts: dict[str, Graft], answer: Answer, owner: str) -> tuple[float, int]:
    """The error and the name of the token at which a module errs most."""
    own = (found for key, found in answer.errors.items() if grafts[key].owner == owner)
    return max(((error, name) for _, _, name, error in own), default=(0.0, 0))
