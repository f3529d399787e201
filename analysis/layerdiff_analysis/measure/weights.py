"""Weights that differ by more than a cast explains."""

from dataclasses import dataclass

import numpy as np

from layerdiff_analysis.align.module_names import ModuleNames
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.rounding import row_roundoff
from layerdiff_core.events import BY_PARTS, Fingerprint
from layerdiff_core.format.sketch import squared_norm
from layerdiff_core.rows import BUCKETS

# A cast errs by under half a step on average; one sketch can overstate that by a third.
_CAST_STEPS = 1.25
_SUMMING_ERROR = 1e-4  # between fingerprints of equal values that were summed in another order
_MOVED = 0.5  # values that have changed places are about 1.4 apart


@dataclass(frozen=True)
class WeightPair:
    path: str  # as the candidate spells it
    rank: int | None  # named only where the candidate has several
    baseline: Fingerprint
    candidate: Fingerprint
    rel_l2: float | None  # an estimate; None where shapes or number formats rule it out

    @property
    def module(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def same_values(self) -> bool:
        """In another order, as far as equal sizes and norms can show."""
        return _same_values(self.baseline, self.candidate)

    @property
    def differs(self) -> bool:
        if self.candidate.nonfinite > self.baseline.nonfinite:
            return True
        step = max(row_roundoff(self.baseline.dtype), row_roundoff(self.candidate.dtype))
        return self.rel_l2 is not None and self.rel_l2 > _CAST_STEPS * min(step, 2.0**-8)


def pair_weights(names: ModuleNames, baseline: RunIndex, candidate: RunIndex) -> list[WeightPair]:
    pairs = []
    several = len({rank for _, rank in candidate.models}) > 1
    for (root, rank), model in sorted(candidate.models.items()):
        for path, ours in model.weights.items():
            module, dot, name = path.rpartition(".")
            for other_root, other in names.paths(root, module):
                described = baseline.models.get((other_root, rank)) or baseline.model(other_root)
                key = other + dot + name if other else name
                theirs = described and (described.weights.get(key) or described.weights.get(path))
                if theirs:
                    distance = _distance(theirs, ours)
                    # Another class may store the same matrix transposed.
                    assert described is not None
                    other_class = described.modules.get(other) != model.modules.get(module)
                    if other_class and (distance or 0) > _MOVED and _same_values(theirs, ours):
                        distance = None
                    pairs.append(
                        WeightPair(path, rank if several else None, theirs, ours, distance)
                    )
                    break
    return pairs


def _distance(baseline: Fingerprint, candidate: Fingerprint) -> float | None:
    floats = ["float" in w.dtype and "float8" not in w.dtype for w in (baseline, candidate)]
    if baseline.shape != candidate.shape or (not all(floats) and baseline.dtype != candidate.dtype):
        return None
    if baseline.hash == candidate.hash != BY_PARTS:
        return 0.0
    error = abs(candidate.norm - baseline.norm)
    sketched = not any(w.hash.startswith("statistics:") for w in (baseline, candidate))
    if sketched and len(baseline.buckets) == len(candidate.buckets) == BUCKETS:
        gap = np.array(candidate.buckets) - np.array(baseline.buckets)
        size = int(np.clip(np.prod(baseline.shape, dtype=np.float64), 1, 2**50))
        error = max(error, float(np.sqrt(squared_norm(gap, size))))
    distance = error / (baseline.norm or candidate.norm or 1.0)
    if BY_PARTS in (baseline.hash, candidate.hash) and distance < _SUMMING_ERROR:
        return 0.0
    return distance if np.isfinite(distance) else None


def _same_values(baseline: Fingerprint, candidate: Fingerprint) -> bool:
    tolerance = 1e-5 if baseline.dtype == candidate.dtype else 3e-4
    is_close = abs(candidate.norm - baseline.norm) <= tolerance * baseline.norm
    return (
        is_close and len(baseline.shape) > 1 and sorted(baseline.shape) == sorted(candidate.shape)
    )
