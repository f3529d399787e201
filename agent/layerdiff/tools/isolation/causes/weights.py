"""Says how a weight differs from the baseline's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from layerdiff.kernels.weights.quantization import SAMPLED_ROWS, find_grid
from layerdiff.tools.isolation.causes.case import listed

_LEFT = 0.03  # of the squared difference, that a description may leave out
_MOST_RANK = 256


def describe_change(name: str, ours: Tensor | None, theirs: Tensor) -> tuple[str, str] | None:
    """A pattern and its words. None if the two are equal."""
    if ours is None:
        return "missing_weight", f"its {name} is missing"
    got, expected = ours.float(), theirs.float()
    if torch.equal(got, expected):
        return None
    if not got.isfinite().all() and expected.isfinite().all():
        return "nonfinite_weights", f"its {name} has NaN or Inf"
    if ours.dtype != theirs.dtype and torch.equal(ours, theirs.to(ours.dtype)):
        dtypes = [str(each.dtype).removeprefix("torch.") for each in (ours, theirs)]
        return "narrower_weights", f"its {name} is held in {dtypes[0]}, and not in {dtypes[1]}"
    gap = got - expected
    # Each side's own rounding is no part of the change.
    step = max(
        (torch.finfo(w.dtype).eps for w in (ours, theirs) if w.is_floating_point()), default=0
    )
    allowed = _LEFT * gap.square().sum() + min((step * got.norm()) ** 2 / 8, gap.square().sum() / 3)
    for pattern, words, guess in _guesses(got, expected):
        if (got - guess).square().sum() <= allowed:
            return pattern, f"its {name} {words}"
    size = float(gap.norm() / expected.norm().clamp_min(1e-30))
    if got.ndim > 1:
        matrix = got.flatten(0, -2)
        if size < 0.5 and (
            grid := find_grid(matrix[:: max(len(matrix) // SAMPLED_ROWS, 1)].numpy())
        ):
            return "quantized_weights", f"its {name} is rounded to about {grid}"
    if float((got * expected).sum().abs()) < 0.1 * float(got.norm() * expected.norm()):
        words = f"its {name} is unrelated to the baseline's, as if it was not loaded"
        return "unrelated_weights", words
    return "other_weights", f"its {name} differs from the baseline's by {size:.1%}"


def _guesses(got: Tensor, expected: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    """Simplest first."""
    gap = got - expected
    yield "zeroed_weights", "is all zeros", torch.zeros_like(got)
    yield "default_weights", "is all ones, as if it was not loaded", torch.ones_like(got)
    factor = float((got * expected).sum() / expected.square().sum().clamp_min(1e-60))
    yield "scaled_weights", f"is {factor:.4g} times the baseline's", factor * expected
    yield "offset_weights", f"is the baseline's plus {float(gap.mean()):.4g}", expected + gap.mean()
    for axis in range(got.ndim):
        is_zero = (got.movedim(axis, 0).reshape(got.shape[axis], -1) == 0).all(1)
        if is_zero.any():
            at = torch.nonzero(is_zero)[:, 0]
            words = f"is zero at index {listed(at.tolist())} of dimension {axis}"
            yield "zeroed_weights", words, expected.index_fill(axis, at, 0)
    if got.ndim == 2 and got.shape[0] == got.shape[1]:
        yield "transposed_weight", "is transposed", expected.T
    # Equal values in another order, once sorted, are equal.
    ours, theirs = (each.flatten().sort() for each in (got, expected))
    if (ours.values - theirs.values).norm() < 2**-8 * expected.norm() < gap.norm() / 30:
        yield "reordered_weights", "has the baseline's values in another order", got
    if got.ndim == 2 and min(got.shape) >= 16:
        rows = torch.nonzero(gap.norm(dim=1) > gap.norm(dim=1).max() / 20)[:, 0]
        if 2 * len(rows) <= len(got):
            words = f"differs in row {listed(rows.tolist())}"
            yield "other_rows", words, expected.index_copy(0, rows, got[rows])
        factors = (got * expected).sum(1, keepdim=True) / expected.square().sum(1, keepdim=True)
        yield "scaled_weights", "has a gain for each output", factors.nan_to_num() * expected
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            left, sizes, right = torch.svd_lowrank(gap, min(_MOST_RANK + 8, min(got.shape) // 2))
        rank = int((sizes[:-1] / sizes[1:].clamp_min(float(sizes[0]) * 1e-3)).argmax()) + 1
        if 1 < rank <= min(got.shape) // 4:
            words = (
                f"differs by a matrix of rank {rank}, as with an adapter that is missing or scaled"
            )
            update = left[:, :rank] * sizes[:rank] @ right[:, :rank].T
            yield "adapter_weights", words, expected + update
