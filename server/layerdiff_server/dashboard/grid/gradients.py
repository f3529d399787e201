"""The gradient monitor's results as a sheet: parameters in place of modules, steps as columns."""

from collections.abc import Sequence

import numpy as np

from layerdiff_analysis.tile import COLUMN, CellState
from layerdiff_core.models.api import Gradient
from layerdiff_server.dashboard.grid.measures import Array
from layerdiff_server.dashboard.grid.sheet import STATE, Part, Sheet


def gradient_sheet(gradients: Sequence[Gradient], *, differences: bool) -> Sheet:
    """With `differences`, the states tell how each gradient stands against the baseline's."""
    parameters = {name: i for i, name in enumerate(dict.fromkeys(g.parameter for g in gradients))}
    moments = {key: i for i, key in enumerate(sorted({(g.step, g.rank) for g in gradients}))}
    columns = np.zeros(len(moments), COLUMN)
    columns["time"] = np.nan
    columns["id"], columns["position"], columns["kl"] = -1, -1, np.nan
    columns["step"], columns["rank"] = np.array(list(moments), np.int64).reshape(-1, 2).T
    cells = (
        np.array([parameters[g.parameter] for g in gradients], np.intp),
        np.array([moments[g.step, g.rank] for g in gradients], np.intp),
    )

    def plane(field: str) -> Array:
        values = np.full((len(parameters), len(moments)), np.nan, np.float32)
        values[cells] = np.array([getattr(g, field) for g in gradients], np.float64)
        return values

    with np.errstate(all="ignore"):
        planes = {
            "norm": plane("norm"),
            "magnitude": np.maximum(plane("max"), -plane("min")),
            "signs": 1 - plane("equal_signs"),
            "norm_error": np.abs(plane("norm") / plane("baseline_norm") - 1),
            STATE: np.zeros((len(parameters), len(moments)), np.uint8),
        }
    planes[STATE][cells] = [_state(gradient, differences) for gradient in gradients]
    return Sheet([Part(list(parameters), columns, [], [], planes.__getitem__)])


def _state(gradient: Gradient, differences: bool) -> CellState:
    if differences and gradient.identical is None:
        return CellState.NOT_COMPARED
    if differences and gradient.identical:
        return CellState.IDENTICAL
    if gradient.norm is None or not np.isfinite(gradient.norm):
        return CellState.NONFINITE
    return CellState.ALL_ZERO if gradient.norm == 0 else CellState.DIFFERS
