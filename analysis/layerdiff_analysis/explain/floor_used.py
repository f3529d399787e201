"""Which floor the candidate was held against, and how small a fault that could show."""

from collections.abc import Sequence

import numpy as np

from layerdiff_analysis.blame.detect.detector import Detector
from layerdiff_analysis.medians import finite_median
from layerdiff_core.models.report import Layer, NoiseFloor, Report
from layerdiff_core.render.numbers import error_percent


def floor_used(
    detector: Detector, layers: list[Layer], noise: str | None, passed: Sequence[Report]
) -> NoiseFloor:
    smallest = finite_median(np.array([layer.smallest_fault or np.nan for layer in layers]))
    floor = NoiseFloor(
        source="model", false_alarm_rate=detector.rate, smallest_fault=smallest, description=""
    )
    words = "predicted from both runs' rounding"
    if noise is not None:
        floor.source, floor.runs, words = "noise_run", [noise], f'measured on the run "{noise}"'
    elif "measured" in detector.priors.sources:
        floor.source, floor.runs = "passed_runs", [report.candidate.name for report in passed]
        words = f"measured on runs that passed ({', '.join(floor.runs)})"
    elif "layers" in detector.priors.sources:
        floor.source, words = "like_layers", words + " and from like layers"
    floor.description = f"Noise was {words}."
    if smallest:
        floor.description += (
            f" In a typical module, a fault of about {error_percent(smallest)} on every token "
            "would be named."
        )
    return floor
