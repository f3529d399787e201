"""From a plain comparison's matching to the grafts, and from the answers to each module's error."""

import math
from statistics import median

from layerdiff.isolation.task import Answer, Graft
from layerdiff_core.isolation import ModuleResult
from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame.choices import chooses

# A layer's error over its format's, and that over the usual layer's.
_POOLED_MARGIN, _ROW_MARGIN = 1.7, 4.0
_MOST_USUAL = 1.6  # beyond this, what all layers share is no longer their format
_ROUNDING = 0.01  # of the activations, which adds to a fine format's error


def plan_grafts(nodes: list[MatchedTensor]) -> dict[str, Graft]:
    """Wrong positions are left wrong, so that the module that reads them shows it."""
    grafts = {}
    for node in nodes:
        hypothesis, site = node.match.hypothesis, node.site
        if node.owner is None or site.call.key.kind != "module":
            continue
        if node.is_choice and not chooses(node):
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
    grafts: dict[str, Graft], answer: Answer, accepts: bool
) -> dict[str, ModuleResult]:
    results: dict[str, ModuleResult] = {}
    ratios: dict[str, tuple[float, float]] = {}
    for key, (error, size, _, _) in answer.errors.items():
        owner = grafts[key].owner
        result = results.setdefault(owner, ModuleResult(own_error=0.0))
        result.own_error = max(result.own_error or 0.0, math.sqrt(error / size) if size else 0.0)
        if grafts[key].modules and owner in answer.predicted and size and error:
            predicted, worst_row = answer.predicted[owner]
            result.format_error = math.sqrt(predicted / size)
            slack = math.hypot(1, _ROUNDING / (result.format_error or 1))
            ratios[owner] = math.sqrt(error / predicted) / slack, worst_row / slack
    usual = min(max(median(r for r, _ in ratios.values()), 0.8), _MOST_USUAL) if ratios else 1
    for owner, (pooled, row) in ratios.items() if accepts else ():
        results[owner].accepted = pooled <= _POOLED_MARGIN * usual and row <= _ROW_MARGIN * usual
    return results


def worst_row(grafts: dict[str, Graft], answer: Answer, owner: str) -> tuple[float, int]:
    """The error and the name of the token at which a module errs most."""
    own = (found for key, found in answer.errors.items() if grafts[key].owner == owner)
    return max(((error, name) for _, _, name, error in own), default=(0.0, 0))
