"""A module's number formats: as its library declares them, or else as its behaviour shows them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from layerdiff.capture.model.quantization import WHOLE, NumberFormat, Scheme, declared_scheme
from layerdiff.kernels.weights.quantization import SAMPLED_ROWS, Grid, find_grid
from layerdiff.recorder import session
from layerdiff.rerun.structure import tensors_in
from layerdiff.tools.isolation.rounding import RoundingModel, best_steps, weight_variance

_PROBED_ROWS = 8
_TINY = 2.0**-10  # of the largest value. 8-bit integers round it to zero, and float8 keeps it.


class _Rounded(NamedTuple):
    """A matrix whose values lie on a grid."""

    grid: Grid
    steps: Tensor  # for each element


def rounding_model(module: Module, given: Tensor | None) -> RoundingModel | None:
    """None if its weights are not quantized. `given` holds rows of its input."""
    if any(True for child in module.children() for _ in child.parameters()):
        return None
    stored = _matrices(module)
    scheme = declared_scheme(module)
    weight = None if given is None else _acting_weight(module, given)
    if weight is None or given is None:
        return _of_other_module(stored, scheme)
    if scheme is None and (format := _float8_format(stored)):
        scheme = Scheme("", format, _probed_inputs(module, weight, given, format))
    if scheme:
        variance = weight_variance(weight, scheme.weights)
        return RoundingModel.of_linear(str(scheme), weight, variance, scheme.inputs)
    if (rounded := _on_grid(weight)) is None:
        return None
    inputs = _probed_inputs(module, weight, given, None)
    name = f"weights {rounded.grid}" + (f", activations {inputs.named('token')}" if inputs else "")
    model = RoundingModel.of_linear(name, weight, rounded.steps.square() / 12, inputs)
    if any(not w.is_floating_point() and w.numel() == weight.numel() for w in stored):
        model.bits_used = rounded.grid.bits
    return model


def weight_steps(module: Module, given: Tensor) -> Tensor | None:
    """The step between a quantized linear layer's levels at each weight, as [outputs, inputs]."""
    if any(True for _ in module.children()) or (weight := _acting_weight(module, given)) is None:
        return None
    if rounded := _on_grid(weight):
        return rounded.steps
    scheme = declared_scheme(module)
    return best_steps(weight, scheme.weights) if scheme and not scheme.weights.is_float else None


def as_linear(module: Module, given: Tensor) -> tuple[Tensor, Tensor] | None:
    """The weight, as [outputs, inputs], and the bias with which it acts, however it stores them."""
    width = given.shape[-1]
    is_plain = type(module) is Linear and "forward" not in vars(module)
    if isinstance(module, Linear) and is_plain and type(module.weight) is Parameter:
        weight = module.weight.detach()
        bias = weight.new_zeros(len(weight)) if module.bias is None else module.bias.detach()
        return (weight, bias) if weight.shape[1] == width else None
    # A power of two within the input's range survives the rounding of activations.
    size = 2.0 ** float(
        (given.abs().max().float().nan_to_num(1, 1).log2() - 1).floor().nan_to_num(0, 0, 0)
    )
    probes = size * torch.eye(width + 1, width, dtype=given.dtype, device=given.device)
    if (results := _forward(module, probes)) is None:
        return None
    return (results[:-1] - results[-1]).T / size, results[-1]


def _forward(module: Module, rows: Tensor) -> Tensor | None:
    try:
        with session.paused(), torch.no_grad():
            results = tensors_in(module.forward(rows))[0].float()
    except (TypeError, RuntimeError, IndexError, ValueError, AssertionError):  # it needs more
        return None
    return results if results.ndim == 2 and len(results) == len(rows) else None


def _matrices(module: Module) -> list[Tensor]:
    return [w for w in (*module.parameters(), *module.buffers()) if w.ndim > 1]


def _acting_weight(module: Module, given: Tensor) -> Tensor | None:
    """None if the module is no linear layer."""
    is_packed = any(isinstance(v, Tensor) and v.ndim > 1 for v in vars(module).values())
    has_matrix = _matrices(module) or is_packed or hasattr(module, "in_features")
    is_convolution = hasattr(module, "kernel_size")
    if not has_matrix or is_convolution or not given.is_floating_point():
        return None
    linear = as_linear(module, given)
    return None if linear is None else linear[0]


def _of_other_module(stored: list[Tensor], scheme: Scheme | None) -> RoundingModel | None:
    """Such as an embedding table, or a stack of experts."""
    relative, name = 0.0, str(scheme or "")
    largest = max(map(Tensor.numel, stored), default=0)
    matrices = [w.detach() for w in stored if w.is_floating_point() and w.numel() * 4 > largest]
    for weight in matrices:
        values = weight if type(weight) in (Tensor, Parameter) else weight.dequantize()
        plain = values.flatten(0, -2)
        if scheme:
            variance = weight_variance(plain, scheme.weights)
        elif rounded := _on_grid(plain):
            variance, name = rounded.steps.square() / 12, f"weights {rounded.grid}"
        else:
            continue
        # An activation between two matrices amplifies the first one's error.
        relative += len(matrices) * float(variance.sum() / plain.float().square().sum())
    return RoundingModel(name, relative=relative) if relative else None


def _float8_format(stored: list[Tensor]) -> NumberFormat | None:
    largest = max(stored, key=Tensor.numel, default=None)
    if largest is None or "float8" not in str(largest.dtype):
        return None
    return NumberFormat(8, True, is_e5m2="e5m2" in str(largest.dtype))


def _probed_inputs(
    module: Module, weight: Tensor, given: Tensor, weights: NumberFormat | None
) -> NumberFormat | None:
    """Feeds it tiny values beside large ones. Those that share their scale come out as zeros."""
    rows, peak = given[-_PROBED_ROWS:], float(given.abs().max())
    tiny = (rows / rows.abs().amax(1, keepdim=True).clamp_min(1e-30) * peak * _TINY).to(rows.dtype)
    wanted, large = tiny.float() @ weight.float().T, torch.zeros_like(rows[:1])
    large[:, ::16] = peak

    def survives(beside: Tensor, within: Tensor) -> bool:
        results = _forward(module, torch.cat([tiny + within, within, beside]))
        if results is None:
            return True
        got = results[: len(tiny)] - results[len(tiny)]
        return bool((got * wanted).sum() >= wanted.square().sum() / 2)

    nothing = torch.zeros_like(large)
    if not survives(large, nothing):
        return NumberFormat(8, block=(WHOLE, WHOLE), is_static=not survives(nothing, nothing))
    if not survives(nothing, large):
        return NumberFormat(8)
    if weights and (results := _forward(module, torch.cat([rows, nothing]))) is not None:
        exact = rows.float() @ weight.float().T
        gap = (results[:-1] - results[-1] - exact).norm() / exact.norm()
        return weights if gap > weights.float_error / 2 else None
    return None


def _on_grid(weight: Tensor) -> _Rounded | None:
    """Groups may run along either side."""
    for is_transposed in (False, True):
        matrix = weight.T if is_transposed else weight
        sample = matrix[:: max(len(matrix) // SAMPLED_ROWS, 1)].float().cpu().contiguous()
        if grid := find_grid(sample.numpy()):
            groups = matrix.reshape(len(matrix), -1, grid.group).float()
            spans = groups.amax(2, keepdim=True) - groups.amin(2, keepdim=True)
            steps = (grid.step * spans).expand_as(groups).reshape(matrix.shape)
            return _Rounded(grid, steps.T if is_transposed else steps)
    return None
