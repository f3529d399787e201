"""The most error that row-wise code can pass on, if all of it lies where it is amplified most.

Trained models do put it there. Near a massive activation, one channel holds most of a row's error.
"""

import numpy as np

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.evidence import Evidence, Matrix
from layerdiff_analysis.blame.noise import NoiseModel
from layerdiff_analysis.medians import finite_median


def passed_on_at_most(nodes: list[MatchedTensor], evidence: Evidence, model: NoiseModel) -> Matrix:
    """Relative errors, as [sites, token pairs]. 0 where no bound is known."""
    bound = np.zeros_like(evidence.error)
    with np.errstate(all="ignore"):
        for node in nodes:
            given = [n for n in node.sources if not n.is_choice]
            if not given:
                continue
            if node.code_kind == "matrix":
                bound[node.site.id] = _through_matrix(evidence, node.site.id, given[0].site.id)
            elif node.code_kind == "gated":
                bound[node.site.id] = _through_product(
                    evidence, node.site.id, *_factors(node, given)
                )
        most = model.most_amplification * evidence.inherited
        return np.asarray(np.minimum(bound, most))


def _through_matrix(evidence: Evidence, at: int, given: int) -> Matrix:
    """A matrix that blows up some rows has a direction that it amplifies.

    Those rows point only partly along it, so their lead over the usual row counts twice.
    """
    scales = evidence.size[at] / evidence.size[given]
    most = np.fmax.reduce(scales, initial=0) ** 2 / (finite_median(scales) or 1)
    return np.asarray(evidence.error[given] * most / scales)


def _through_product(evidence: Evidence, at: int, first: int, second: int) -> Matrix:
    """Each factor's whole error may meet the other factor's largest element."""
    error, size, peak = evidence.error, evidence.size, evidence.peak
    pairs = (first, second), (second, first)
    return np.asarray(sum(error[a] * size[a] * peak[b] for a, b in pairs) / size[at])


def _factors(node: MatchedTensor, given: list[MatchedTensor]) -> tuple[int, int]:
    """The sites that a gated product multiplies. A fused kernel's one input holds both."""
    if node.from_leaf:
        return given[0].site.id, given[-1].site.id
    made = [n for n in given if n.site.main and n.site.call.parent is node.owner]
    gate = next((n for n in made if n.code_kind == "elementwise"), given[-1])
    read = {twin for site in gate.site.call.inputs for twin in site.twins}
    others = [n for n in made if n is not gate]
    other = next((n for n in reversed(others) if n.site not in read), (others or given)[-1])
    return gate.site.id, other.site.id
