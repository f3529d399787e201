"""Activations that are passed on as float8 codes beside their scale."""

from collections.abc import Iterable

from torch import Tensor

from layerdiff.kernels.tensors import isolated, plain


def codes_and_scale(items: Iterable[object]) -> tuple[Tensor, Tensor] | None:
    """The scale is one for the tensor, for each row, or for each group of adjacent columns."""
    tensors = [item for item in items if isinstance(item, Tensor)]
    if len(tensors) != 2:
        return None
    codes, scale = tensors
    if not (codes.is_floating_point() and codes.element_size() == 1 and scale.is_floating_point()):
        return None
    rows = codes.numel() // codes.shape[-1] if codes.ndim and codes.numel() else 0
    by_rows = rows and scale.numel() % rows == 0 and 0 < scale.numel() < codes.numel()
    fits = scale.numel() == 1 or (by_rows and codes.numel() % scale.numel() == 0)
    return (codes, scale) if rows and fits and scale.device == codes.device else None


@isolated
def scaled(codes: Tensor, scale: Tensor) -> Tensor:
    factors = plain(scale).float().reshape(-1, 1)
    return (plain(codes).float().reshape(len(factors), -1) * factors).view(codes.shape)
