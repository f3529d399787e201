"""What is known of one faulty tensor, and how well a guess at it fits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from layerdiff_core.models.isolation import Cause
from layerdiff_core.rows import Rows

_AFFECTED = 0.15  # of the usual faulty row's error


class Source(NamedTuple):
    """A tensor that the faulty code could read, as the baseline has it."""

    rows: Tensor
    is_input: bool  # of the module, as opposed to a child's output
    name: str = ""


@dataclass(eq=False)
class Case:
    """Tensors are float64 [rows, width], for the same tokens."""

    expected: Tensor
    got: Tensor
    tokens: Rows
    dtype: torch.dtype  # the candidate's
    sources: list[Source] = field(default_factory=list)
    earlier: Tensor | None = None  # the same place in the layer before
    weights: dict[str, Tensor] = field(default_factory=dict)  # the candidate's module's own
    head_sizes: list[int] = field(default_factory=list)
    theta: float = 10_000.0
    roundoff: float = 0.0  # of the coarser side's dtype
    settings: dict[str, float] = field(default_factory=dict)  # the baseline's, by name
    terms: list[Source] = field(default_factory=list)  # that the module may have added up
    has_adapter: bool = False  # a child's name says so
    step_product: Tensor | None = None  # of a quantized layer: its input times its weights' steps
    places: Tensor | None = None  # [rows, 2]: the candidate's pass, and the token's index there

    def first_rows(self, count: int) -> "Case":
        """Those with the lowest positions, which need no others as their context."""
        at = torch.from_numpy(self.tokens["position"].argsort(kind="stable")[:count])
        sources = [source._replace(rows=source.rows[at]) for source in self.sources]
        places = None if self.places is None else self.places[at]
        tensors = {"expected": self.expected[at], "got": self.got[at], "places": places}
        return replace(self, **tensors, tokens=self.tokens[at.numpy()], sources=sources)  # type: ignore[arg-type]

    def setting(self, *names: str) -> float:
        """The first of them that the baseline has, or 0."""
        return next((self.settings[name] for name in names if self.settings.get(name)), 0.0)

    @cached_property
    def row_weights(self) -> Tensor:
        """[rows, 1]. The faulty rows count alike, however large, and the others not at all."""
        sizes = torch.maximum(self.expected.norm(dim=1), self.got.norm(dim=1)).clamp_min(1e-30)
        errors = (self.got - self.expected).norm(dim=1) / sizes
        usual = errors[errors >= errors.max() / 8].median()
        weights: Tensor = (errors >= _AFFECTED * usual) / sizes
        return weights[:, None]

    @property
    def affected(self) -> Tensor:
        return self.row_weights[:, 0] > 0

    def explained(self, guess: Tensor) -> float:
        """The share of the squared error that is gone if the candidate computes `guess`."""
        left, whole = (
            float(((self.got - other) * self.row_weights).square().sum())
            for other in (guess, self.expected)
        )
        return max(1 - left / whole, 0.0) if whole and left == left else 0.0

    def factor_of(self, rows: Tensor) -> float:
        """By least squares, the multiple of these rows that is nearest to the error."""
        basis, gaps = rows * self.row_weights, (self.got - self.expected) * self.row_weights
        return float((basis * gaps).sum() / basis.square().sum().clamp_min(1e-300))

    def cause(self, pattern: str, description: str, guess: Tensor) -> Cause:
        return Cause(pattern=pattern, description=description, explained=self.explained(guess))

    def is_expected(self, guess: Tensor, tolerance: float = 0.03) -> bool:
        """Whether this is the baseline's tensor, to within half precision."""
        errors = (guess - self.expected).norm(dim=1) / self.expected.norm(dim=1).clamp_min(1e-30)
        return bool(errors.median() < tolerance)

    def changed(self, right: Tensor, wrong: Tensor) -> Tensor:
        """A guess from two simulations, in which their own rounding cancels."""
        return self.expected + wrong - right


def minimize(misfit: Callable[[float], float], start: float) -> float:
    """The positive value that fits best, within a factor of 100 of the start."""
    best, least = start, misfit(start)
    for factor in (8.0, 4.0, 2.0, 1.4, 1.2, 1.1, 1.05, 1.02, 1.01, 1.005, 1.002):
        least, best = min((least, best), *((misfit(x), x) for x in (best * factor, best / factor)))
    return best


def listed(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]} to {numbers[-1]}"
    more = f" and {len(numbers) - 6} more" if len(numbers) > 6 else ""
    return ", ".join(map(str, numbers[:6])) + more
