"""Loops that feed a model's output back to it, as in diffusion."""

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.blame.detect.detector import NodeScore
from layerdiff_analysis.blame.evidence import Evidence
from layerdiff_analysis.blame.noise import NoiseModel
from layerdiff_analysis.medians import finite_median, row_medians


def steps_before_feedback(
    bad_input: NodeScore, evidence: Evidence, model: NoiseModel
) -> NDArray[np.bool_] | None:
    """The steps whose input is still right, if later inputs only carry on their error."""
    steps, at = evidence.token_pairs["step"], bad_input.node.site.id
    if evidence.token_pairs["causal"].any() or not bad_input.affected.any():
        return None
    largest, first_wrong = 0.0, None
    for step in np.unique(steps[bad_input.judged]).tolist():
        rows = steps == step
        error = finite_median(evidence.error[at][rows]) or 0.0
        floor = model.loop_gain * (finite_median(evidence.floor[at][rows]) or 0.0)
        if error > floor + model.loop_gain * largest:
            return None
        first_wrong = step if first_wrong is None and error > floor else first_wrong
        largest = float(np.fmax.reduce(row_medians(evidence.error[:, rows]), initial=largest))
    return np.asarray(steps < (steps.max() + 1 if first_wrong is None else first_wrong))
