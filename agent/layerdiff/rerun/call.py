"""A finished call, kept so that it can be run again in other ways."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff.rerun.choices import Choices
from layerdiff.rerun.copies import as_array, copy_strided
from layerdiff.rerun.precision import WIDENED, Precision
from layerdiff.rerun.structure import Convert, named_tensors

# Every tensor that a call's own code made, by name. The first tensor that it returns is "output".
Products = dict[str, Tensor]


@dataclass(frozen=True)
class Way:
    """How to run a call again. The default repeats it as it was."""

    reference: bool = False  # by the trusted implementation, not by the one under test
    wide: bool = False  # in higher precision
    on_cpu: bool = False
    change: Convert | None = None  # applied to each floating input, in its own dtype
    jitter: int | None = None  # seeds noise on the widened inputs, as large as their rounding
    choices: Choices | None = None
    redraw: bool = False  # with other random numbers, except for dropout


class Call(ABC):
    module = ""
    cls = ""
    op = ""
    args: tuple[Any, ...]  # as they were before the call
    kwargs: dict[str, Any]
    products: Products
    precision: Precision
    is_gradient = False  # some rows of a gradient are zero in theory, and only noise in practice
    drew_random = False  # some rerun used random numbers

    @abstractmethod
    def rerun(self, way: Way) -> Products: ...

    @abstractmethod
    def inputs(self) -> Iterable[Tensor]:
        """Every tensor that the call's own code was given."""

    def whole_result(self, way: Way) -> Products:
        """What the call should have returned, with nothing taken from the real one."""
        return self.rerun(way)


class Preparer:
    """Makes a rerun's own copy of each input."""

    def __init__(self, way: Way, precision: Precision) -> None:
        self._way, self._precision = way, precision
        self._noise = None if way.jitter is None else np.random.default_rng([0x5EED, way.jitter])

    def input(self, tensor: Tensor) -> Tensor:
        if self._way.change and tensor.dtype in WIDENED and tensor.numel():
            tensor = self._way.change(tensor)
        return self.state(tensor)

    def state(self, tensor: Tensor) -> Tensor:
        placed = tensor.cpu() if self._way.on_cpu else tensor
        if self._way.wide and tensor.dtype in WIDENED:
            placed = placed.to(torch.promote_types(tensor.dtype, self._precision.wide))
            if self._noise is not None:
                return self.jittered(placed, tensor.dtype)
        return copy_strided(tensor) if placed is tensor else placed

    def jittered(self, tensor: Tensor, rounded_to: torch.dtype) -> Tensor:
        assert self._noise is not None
        size = self._precision.rounding(rounded_to)
        # Add the noise in NumPy. A wrong torch kernel here would look like ill conditioning.
        values = as_array(tensor)
        with np.errstate(all="ignore"):
            moved = values * self._noise.uniform(1 - size, 1 + size, values.shape)
            moved = np.where(np.abs(moved) <= torch.finfo(tensor.dtype).max, moved, values)
        # Keeping the layout keeps later views valid.
        return torch.empty_like(tensor).copy_(torch.from_numpy(moved))


def name_outputs(output: Any) -> Products:
    found = named_tensors(output, "output")
    return {name if index else "output": tensor for index, (name, tensor) in enumerate(found)}


def narrowed(precise: Tensor, like: Tensor) -> Tensor:
    """In the place and dtype of `like`. Finite values stay finite, so a mask stays a mask."""
    if like.is_floating_point() and precise.is_floating_point():
        most = min(torch.finfo(like.dtype).max, torch.finfo(precise.dtype).max)
        precise = torch.where(precise.isinf(), precise, precise.clamp(-most, most))
    return precise.to(like.device, like.dtype)
