"""The error that honest rounding to a module's weight format would give."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from layerdiff import session
from layerdiff.checks.structure import tensors_in
from layerdiff.kernels.quantization import SAMPLED_ROWS, find_grid


class RoundingModel(NamedTuple):
    by_input: Tensor | None  # for a linear layer: the variance that each input's weights add
    relative: float  # for any other: the squared relative error of its weights

    def squared_errors(self, given: Tensor | None, sizes: Tensor) -> Tensor:
        if self.by_input is None or given is None:
            return self.relative * sizes
        return (given.float().square() @ self.by_input).double()


def rounding_model(module: Module, given: Tensor | None) -> RoundingModel | None:
    """None if its weights are not quantized. `given` holds rows of its input."""
    if any(True for child in module.children() for _ in child.parameters()):
        return None
    stored = [w for w in (*module.parameters(), *module.buffers()) if w.ndim > 1]
    is_packed = not stored and any(
        isinstance(v, Tensor) and v.ndim > 1 for v in vars(module).values()
    )
    is_linear = given is not None and given.is_floating_point() and all(w.ndim == 2 for w in stored)
    if is_linear and given is not None and (stored or is_packed or hasattr(module, "in_features")):
        linear = as_linear(module, given)
        variance = None if linear is None else _variance(linear[0])
        return None if variance is None else RoundingModel(variance.sum(0), 0.0)
    relative = 0.0
    for weight in (w.detach().flatten(0, -2) for w in stored if w.is_floating_point()):
        plain = weight if type(weight) in (Tensor, Parameter) else weight.dequantize()
        if (variance := _variance(plain)) is not None:
            # An activation between two matrices amplifies the first one's error.
            relative += len(stored) * float(variance.sum() / plain.float().square().sum())
    return RoundingModel(None, relative) if relative else None


def as_linear(module: Module, given: Tensor) -> tuple[Tensor, Tensor] | None:
    """The weight, as [outputs, inputs], and the bias with which it acts, however it stores them."""
    width = given.shape[-1]
    if (
        type(module) is Linear
        and type(module.weight) is Parameter
        and module.weight.shape[1] == width
    ):
        weight = module.weight.detach()
        return weight, weight.new_zeros(
            len(weight)
        ) if module.bias is None else module.bias.detach()
    probes = torch.eye(width + 1, width, dtype=given.dtype, device=given.device)
    try:
        with session.paused(), torch.no_grad():
            results = tensors_in(module.forward(probes))[0].float()
    except (TypeError, RuntimeError, IndexError, ValueError, AssertionError):  # it needs more
        return None
    return ((results[:-1] - results[-1]).T, results[-1]) if results.ndim == 2 else None


def _variance(weight: Tensor) -> Tensor | None:
    """Of each element's rounding. Groups may run along either side."""
    for is_transposed in (False, True):
        matrix = weight.T if is_transposed else weight
        sample = matrix[:: max(len(matrix) // SAMPLED_ROWS, 1)].float().cpu().contiguous()
        if grid := find_grid(sample.numpy()):
            groups = matrix.reshape(len(matrix), -1, grid.group).float()
            steps = grid.step * (groups.amax(2, keepdim=True) - groups.amin(2, keepdim=True))
            variance = (steps.square() / 12).expand_as(groups).reshape(matrix.shape)
            return variance.T if is_transposed else variance
    return None
