"""Work that has moved between a module and its parent, as with a fused shared expert.

The child's output differs, the parent's own code makes up for it, and the parent's output is right.
"""

from collections.abc import Collection

import numpy as np

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.observe.sums import Sums
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.medians import finite_median
from layerdiff_analysis.read.sites import CallInfo


def offsetting_parents(
    expected: Expected, sums: Sums, regrouped: set[CallInfo], grafted: Collection[str]
) -> set[CallInfo]:
    """`regrouped` holds the parents whose children are not the same in both runs.

    A parent that was handed a `grafted` site's tensor is right whatever that child returned.
    """
    evidence, errors, vanishes = expected.evidence, expected.error_medians, expected.model.vanishes
    found: set[CallInfo] = set()

    def absolute(node: MatchedTensor) -> float:
        at = node.site.id
        return finite_median(evidence.error[at] * evidence.size[at]) or 0.0

    for node in expected.nodes:
        call = node.site.call
        if not (node.site.main and call.children and node.site.is_float):
            continue
        terms = sums.terms_of(node.site)
        for child in node.sources:
            factor = abs(terms.get(child.site, call in regrouped and child.width == node.width))
            is_far = errors[child.site.id] > vanishes * errors[node.site.id]
            if not (factor and is_far and child.site.main and child.site.call.parent is call):
                continue
            if any(twin.key in grafted for twin in (child.site, *child.site.twins)):
                continue
            if factor * absolute(child) > vanishes * absolute(node) and _is_healthy(node, expected):
                found.add(call)
    return found


def _is_healthy(node: MatchedTensor, expected: Expected) -> bool:
    """Judged from its own inputs, as if nothing inside it had been recorded."""
    given = [
        expected.error_medians[n.site.id] for n in node.sources if n.site.call is node.site.call
    ]
    handed = np.hypot(np.fmax.reduce(given, initial=0), 4 * node.unit_roundoff)
    return bool(expected.error_medians[node.site.id] < expected.model.vanishes * handed)
