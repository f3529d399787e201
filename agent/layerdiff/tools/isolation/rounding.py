"""The error that the best use of a number format gives a layer, whatever scales it was given."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from layerdiff.capture.model.quantization import NumberFormat
from layerdiff_core.numerics.rounding import level_step

_DIRECTIONS = 64  # of a layer's output, on which its input's rounding is tried
# A calibrated range comes from other text. It may be this much wider or narrower than the best.
_CALIBRATION = 1.5


@dataclass
class RoundingModel:
    name: str
    by_input: Tensor | None = None  # of a linear layer: the variance that each input's weights add
    relative: float = 0.0  # of any other module: the squared relative error of its weights
    by_row: float = 0.0  # of a table: the squared error of a row, where all share one scale
    bits_used: int | None = None  # where bytes hold its codes, and nothing declares their size
    inputs: NumberFormat | None = None
    gains: Tensor | None = None  # the squared norm of each input's weights
    sketch: Tensor | None = None  # the weight, projected on a few random outputs
    peak: float = 0.0  # of the inputs so far

    @classmethod
    def of_linear(
        cls, name: str, weight: Tensor, variance: Tensor, inputs: NumberFormat | None
    ) -> "RoundingModel":
        """Both tensors are [outputs, inputs]."""
        model = cls(name, variance.sum(0), inputs=inputs)
        if inputs:
            generator = torch.Generator().manual_seed(0)
            directions = torch.randn(_DIRECTIONS, len(weight), generator=generator).to(
                weight.device
            )
            model.gains = weight.float().square().sum(0)
            model.sketch = directions @ weight.float() / _DIRECTIONS**0.5
        return model

    def squared_errors(self, given: Tensor | None, at: Tensor, sizes: Tensor) -> Tensor:
        """`given` holds all the input's rows. `at` picks some, whose outputs have these sizes."""
        if self.by_input is None or given is None:
            return self.relative * sizes + self.by_row
        given = given.float().nan_to_num(0, 0, 0)
        return (given.square() @ self.by_input + self._from_inputs(given))[at].double()

    def _from_inputs(self, given: Tensor) -> Tensor | float:
        inputs = self.inputs
        if inputs is None or self.gains is None or self.sketch is None:
            return 0.0
        peaks, lost = _blockwise(given.abs(), inputs), torch.zeros_like(given)
        if inputs.is_static:
            self.peak = max(self.peak, float(peaks.max()))
            peaks = torch.full_like(given, self.peak * _CALIBRATION)
            lost = given - given.clamp(-self.peak / _CALIBRATION, self.peak / _CALIBRATION)
        steps = _least_steps(peaks, inputs)
        # Values below half a step become zero. That error is not random, so it is computed.
        is_small = given.abs() < steps / 2
        variance = _variance(given, steps, inputs) * ~is_small
        lost = torch.where(is_small, given, lost)
        return variance @ self.gains + (lost @ self.sketch.T).square().sum(1)


def best_steps(weight: Tensor, format: NumberFormat) -> Tensor:
    """For each element, the step between levels where its block's scale is the best one."""
    weight = weight.float()
    if format.is_symmetric or format.is_float:
        return _least_steps(_blockwise(weight.abs(), format), format)
    span = _blockwise(weight.clamp_min(0), format) + _blockwise(-weight.clamp_max(0), format)
    return span / ((1 << format.bits) - 1)


def weight_variance(weight: Tensor, format: NumberFormat) -> Tensor:
    return _variance(weight.float(), best_steps(weight, format), format)


def _variance(values: Tensor, steps: Tensor, format: NumberFormat) -> Tensor:
    even = steps.square() / 12
    return torch.maximum(even, (format.float_error * values).square()) if format.is_float else even


def _least_steps(peaks: Tensor, format: NumberFormat) -> Tensor:
    """A float format's smallest step is that of its subnormal numbers: E4M3's, E2M3's or E2M1's."""
    if not format.is_float:
        return peaks * level_step(format.bits)
    return peaks * (2.0**-9 / 448 if format.bits > 6 else 1 / 60 if format.bits > 4 else 1 / 12)


def _blockwise(values: Tensor, format: NumberFormat) -> Tensor:
    """For each element of a matrix with no negative value, the largest of its block."""
    rows, columns = (min(n or m, m) for n, m in zip(format.block, values.shape, strict=True))
    peaks = F.max_pool2d(values[None], (rows, columns), ceil_mode=True)[0]
    spread = peaks.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return spread[: values.shape[0], : values.shape[1]]
