"""Another formula on the right input: a transpose, an activation, an epsilon or a dtype."""

from collections.abc import Callable, Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from layerdiff.tools.isolation.causes.case import Case
from layerdiff_core.models.isolation import Cause

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "GELU": F.gelu,
    "tanh GELU": lambda x: F.gelu(x, approximate="tanh"),
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "ReLU": F.relu,
    "squared ReLU": lambda x: F.relu(x).square(),
    "leaky ReLU": F.leaky_relu,
    "ELU": F.elu,
    "Mish": F.mish,
    "hard swish": F.hardswish,
    "softplus": F.softplus,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "no activation": lambda x: x,
}
_NARROW = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
_EPSILONS = (1e-6, 1e-5, 1e-12)


def transposed_weight(case: Case) -> Iterator[Cause]:
    for given, weight, bias in _products(case):
        others = [weight.reshape(weight.shape[::-1]).T, weight.T.reshape(weight.shape)]
        results = [given @ matrix.T + bias for matrix in (weight, *others)]
        for right, wrong in product(results, repeat=2):
            if right is not wrong and case.is_expected(right):
                yield case.cause(
                    "transposed_weight", "its weight is transposed", case.changed(right, wrong)
                )


def other_activation(case: Case) -> Iterator[Cause]:
    width = case.expected.shape[1]
    alike = [source.rows for source in case.sources if source.rows.shape[1] == width][-3:]
    pairs: list[tuple[Tensor, Tensor | float]] = [(rows, 1.0) for rows in alike]
    pairs += [(a, b) for a, b in product(alike, repeat=2) if a is not b]
    for fused in (source.rows for source in case.sources if source.rows.shape[1] == 2 * width):
        pairs += [(fused[:, :width], fused[:, width:]), (fused[:, width:], fused[:, :width])]
    for given, factor in pairs:
        results = {name: function(given) * factor for name, function in _ACTIVATIONS.items()}
        right = min(results, key=lambda name: float((results[name] - case.expected).norm()))
        if case.is_expected(results[right], 0.01) and right != "no activation":
            for name, wrong in results.items():
                words = f"it computes {name} where the baseline has {right}"
                yield case.cause("activation", words, case.changed(results[right], wrong))


def other_epsilon(case: Case) -> Iterator[Cause]:
    """A norm's rows are scaled by √((v + ε) / (v + ε′)), for the variance v of each one's input."""
    inputs, bias = _norm_inputs(case), _bias(case)
    if not inputs or bias.numel() not in (1, case.expected.shape[1]):
        return
    scaled = case.expected - bias
    ratios = ((case.got - bias) * scaled).sum(1) / scaled.square().sum(1).clamp_min(1e-300)
    given = torch.stack(inputs[:2]).sum(0)
    for variance, epsilon in product(
        (given.square().mean(1), given.var(1, correction=0)), _EPSILONS
    ):
        other = float(((variance + epsilon) / ratios.square() - variance)[case.affected].median())
        if other > -epsilon / 10:
            guess = scaled * ((variance + epsilon) / (variance + max(other, 0))).sqrt()[:, None]
            yield case.cause("epsilon", f"its epsilon is about {max(other, 0):.1g}", guess + bias)


def other_norm(case: Case) -> Iterator[Cause]:
    """RMS against layer norm, and a whole row against each head."""
    width, inputs = case.expected.shape[1], _norm_inputs(case)
    if len(inputs) != 1:
        return
    normed = {}
    for size in (width, *(size for size in case.head_sizes if size < width and not width % size)):
        groups = inputs[0].unflatten(1, (-1, size))
        where = "the whole row" if size == width else "each head"
        normed["an RMS norm", where] = F.rms_norm(groups, (size,), eps=1e-6).flatten(1)
        normed["a layer norm", where] = F.layer_norm(groups, (size,), eps=1e-6).flatten(1)
    fits = {}
    for form, rows in normed.items():  # a weight and a bias for each channel
        x, y = rows - rows.mean(0), case.expected - case.expected.mean(0)
        weight = (x * y).sum(0) / x.square().sum(0).clamp_min(1e-300)
        fits[form] = float((weight * x - y).norm() / case.expected.norm()), weight
    right = min(fits, key=lambda form: fits[form][0])
    if fits[right][0] < 0.01 and len(case.expected) >= 6:
        for form, rows in normed.items():
            words = (
                f"it takes {' over '.join(form)}, where the baseline takes {' over '.join(right)}"
            )
            pattern = "norm_axis" if form[0] == right[0] else "norm_kind"
            yield case.cause(
                pattern, words, case.expected + fits[right][1] * (rows - normed[right])
            )


def narrower_dtype(case: Case) -> Iterator[Cause]:
    for dtype in (d for d in _NARROW if torch.finfo(d).eps > torch.finfo(case.dtype).eps):
        name = str(dtype).removeprefix("torch.")

        def rounded(values: Tensor, dtype: torch.dtype = dtype) -> Tensor:
            return values.float().to(dtype).double()

        yield case.cause(
            "narrower_dtype", f"its result is rounded to {name}", rounded(case.expected)
        )
        for given, weight, bias in _products(case):
            if not case.is_expected(right := given @ weight.T + bias):
                continue
            narrow, matrix = rounded(given), rounded(weight)
            for a, b in ((narrow, weight), (given, matrix), (narrow, matrix)):
                wrong = a @ b.T + bias
                for guess in (case.changed(right, wrong), rounded(wrong)):
                    yield case.cause("narrower_dtype", f"it computes in {name}", guess)
        # If all of its values fit a narrower dtype exactly, they were rounded to that dtype.
        fits = [
            float((rounded(x) == x)[case.affected].double().mean())
            for x in (case.got, case.expected)
        ]
        error = ((case.got - case.expected) * case.row_weights).norm(dim=1)[case.affected].median()
        if fits[0] > 0.999 and fits[1] < 0.7 and error < 4 * torch.finfo(dtype).eps:
            yield Cause(
                pattern="narrower_dtype", description=f"it computes in {name}", explained=0.9
            )


def _products(case: Case) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """A linear layer's input, its weight as [outputs, inputs], and its bias."""
    weight, width = case.weights.get("weight"), case.expected.shape[1]
    if weight is None or weight.ndim != 2 or not weight.is_floating_point():
        return
    for source in case.sources[:1]:
        for matrix in (weight.double(), weight.double().T):
            if matrix.shape == (width, source.rows.shape[1]):
                yield source.rows, matrix, _bias(case)


def _bias(case: Case) -> Tensor:
    return case.weights.get("bias", torch.zeros(())).double()


def _norm_inputs(case: Case) -> list[Tensor]:
    """The inputs of the output's width. A module that has a matrix is no norm, and gets none."""
    if any(weight.ndim > 1 for weight in case.weights.values()):
        return []
    width = case.expected.shape[1]
    return [s.rows for s in case.sources if s.is_input and s.rows.shape[1] == width]
