"""How the model's float inputs, such as images, differ between the runs."""

import numpy as np

from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_core.rows import Rows

_CLOSE = 0.01
_MIDDLE_BANDS = slice(3, 5)  # of eight, these lie wholly in the second of three channels


def how_inputs_differ(baseline: RunIndex, candidate: RunIndex) -> str:
    """A sentence on the first sample, or nothing where its summary shows no pattern."""
    theirs, ours = _first_input(baseline), _first_input(candidate)
    if theirs is None or ours is None or not theirs[1]["norm"]:
        return ""
    (shape, r), (other_shape, c) = theirs, ours
    if shape[1:] != other_shape[1:]:
        return f"The input has the shape {list(other_shape)}, and the baseline's {list(shape)}."
    size, ratio = np.linalg.norm(r["bands"]), float(c["norm"] / r["norm"])
    gaps = np.abs(c["bands"] - r["bands"])
    if (
        abs(ratio - 1) > _CLOSE
        and np.linalg.norm(c["bands"] - ratio * r["bands"]) < _CLOSE * ratio * size
    ):
        return f"The input is {ratio:.3g} times the baseline's."
    if gaps.max() < _CLOSE * size:
        return ""
    if len(shape) == 4 and shape[1] == 3 and gaps[_MIDDLE_BANDS].max() < _CLOSE * gaps.max():
        return (
            "The first and last colour channels differ and the middle one does not, as when RGB "
            "and BGR are swapped."
        )
    if np.allclose(
        [c["norm"], c["min"], c["max"]], [r["norm"], r["min"], r["max"]], rtol=_CLOSE / 2
    ):
        return "The input holds the same values in another order: channels or axes are swapped."
    return (
        f"The input ranges from {c['min']:.3g} to {c['max']:.3g}, and the baseline's from "
        f"{r['min']:.3g} to {r['max']:.3g}."
    )


def _first_input(run: RunIndex) -> tuple[tuple[int, ...], Rows] | None:
    with_rows = [ref for ref in run.passes if ref.tensors_seen.any()]  # thinning can leave none
    for item in map(run.load, with_rows[:1]):
        for _, tensor in item.layout.calls[0].inputs:
            spec = item.layout.tensors[tensor]
            if "float" in spec.dtype and spec.rows:
                return spec.shape, item.rows_of(tensor)[0, 0]
    return None
