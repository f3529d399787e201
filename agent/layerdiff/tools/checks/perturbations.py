"""The changes that `perturb` makes to an input. Each makes the same change every time."""

import torch
from torch import Tensor

from layerdiff.rerun.chance import private_generator
from layerdiff.rerun.copies import bits
from layerdiff.rerun.structure import Convert
from layerdiff_core.rows import MASK_MAGNITUDE


def add_noise(tensor: Tensor) -> Tensor:
    """Move each value by about one step of its dtype. A fixed epsilon would round away."""
    signs = torch.randint(2, tensor.shape, generator=private_generator(), device="cpu") * 2 - 1
    step = (signs * torch.finfo(tensor.dtype).eps).to(tensor.device, tensor.dtype)
    return _where_ordinary(tensor, torch.addcmul(tensor, tensor, step))


def bit_noise(tensor: Tensor) -> Tensor:
    return _where_ordinary(tensor, (bits(tensor) ^ 1).view(tensor.dtype))


def change_value(tensor: Tensor) -> Tensor:
    """Swap the first and last entries of each row."""
    if not tensor.ndim or not _is_ordinary(tensor).logical_or_(tensor == 0).all():
        return tensor  # swapping in a mask could hide every entry of a row
    swapped = tensor.clone()
    swapped[..., 0], swapped[..., -1] = tensor[..., -1], tensor[..., 0]
    return swapped


CHANGES: dict[str, Convert] = {
    "add_noise": add_noise,
    "bit_noise": bit_noise,
    "change_value": change_value,
}


def _is_ordinary(tensor: Tensor) -> Tensor:
    limits, size = torch.finfo(tensor.dtype), tensor.abs()
    return (size >= limits.tiny) & (size < min(MASK_MAGNITUDE, 0.99 * limits.max))


def _where_ordinary(tensor: Tensor, changed: Tensor) -> Tensor:
    return torch.empty_like(tensor).copy_(torch.where(_is_ordinary(tensor), changed, tensor))
