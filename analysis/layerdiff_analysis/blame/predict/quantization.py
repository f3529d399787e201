"""The error of a kernel that rounds its input to a few bits, and that of reordered rows."""

import math

import numpy as np

from layerdiff_analysis.align.blocks import Floats
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.evidence import Evidence
from layerdiff_core.numerics.rounding import float_rounding_error, level_step


def input_rounding_error(evidence: Evidence, node: MatchedTensor) -> Floats | float:
    """The relative error of each input row, once it is rounded as the node's kernel says."""
    rounding = node.input_rounding
    if rounding is None:
        return 0.0
    if rounding.is_float:
        return float_rounding_error(rounding.bits)
    source = next((n for n in node.sources if n.site.call is node.owner and not n.is_choice), None)
    group = rounding.group if isinstance(rounding.group, int) else (source or node).width
    # The largest square in a group, over the mean square. For normal values it is about 2 ln n.
    crest: Floats | float = 2 * math.log(max(group, 2))
    if source is not None:
        peak, size = evidence.peak[source.site.id], evidence.size[source.site.id]
        if rounding.group == "tensor":
            peak = np.fmax.reduce(peak, initial=0)
        largest = np.nan_to_num(peak / size) ** 2
        # The row's largest value sets the step of its own group, however far out it lies.
        share = min(group / source.width, 1)
        crest = np.asarray(share * largest + (1 - share) * crest)
    return np.asarray(level_step(rounding.bits) * np.sqrt(crest / 12))


def hand_on_predicted_error(evidence: Evidence, node: MatchedTensor) -> None:
    """A reordered row shows only a part of its error, so its readers inherit the predicted one."""
    at = node.site.id
    predicted = np.hypot(evidence.inherited[at], evidence.floor[at])
    for site in {at, *(twin.id for twin in node.site.twins)}:
        np.maximum(evidence.error[site], np.nan_to_num(predicted), out=evidence.error[site])
