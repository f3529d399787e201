"""Why two tensors are not close, as data and as one line."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff.exact.blocks import (
    BLOCK_ELEMENTS,
    Flags,
    Floats,
    Operand,
    check_tolerances,
    outside_tolerance,
)
from layerdiff_core.errors import LayerdiffError

MismatchFinding = Literal["shape", "all_zero", "nonfinite", "tolerance"]
_Piece = tuple[NDArray[np.int64], Floats, Floats]  # flat indices, reference, candidate


class Element(NamedTuple):
    at: tuple[int, ...]
    reference: float
    candidate: float
    difference: float


@dataclass
class Side:
    shape: tuple[int, ...]
    dtype: str
    elements: int
    norm: float = 0.0  # of the finite values examined
    nonfinite: int = 0

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} ({self.elements} elements)"


@dataclass
class Mismatch:
    """Counts, errors and norms cover the `examined` elements: all, unless `sampled`."""

    reference: Side
    candidate: Side
    rtol: float
    atol: float
    findings: list[MismatchFinding] = field(default_factory=list)
    sampled: bool = False
    examined: int = 0
    mismatched: int = 0
    max_abs: float = 0.0
    mean_abs: float = 0.0
    passing_atol: float = 0.0  # the least that admits every element, with rtol as given
    passing_rtol: float = 0.0  # likewise, with atol as given
    worst: list[Element] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.findings

    @property
    def err_ratio(self) -> float:
        return self.mismatched / self.examined if self.examined else 0.0

    def __str__(self) -> str:
        sides = f"reference {self.reference}, candidate {self.candidate}"
        if "shape" in self.findings:
            return f"shapes differ: {sides}"
        headline = ", ".join(_HEADLINES[finding] for finding in self.findings) or "close"
        parts = [
            f"{headline}: {self.mismatched} of {self.examined} {'sampled ' * self.sampled}elements "
            f"({self.err_ratio:.2%}) outside atol={self.atol:g} rtol={self.rtol:g}",
            sides,
            f"max_abs={self.max_abs:.4g} mean_abs={self.mean_abs:.4g}",
            f"norms {self.reference.norm:.6g} and {self.candidate.norm:.6g}",
            f"non-finite {self.reference.nonfinite} and {self.candidate.nonfinite}",
        ]
        if self.mismatched and math.isfinite(self.passing_atol):
            parts.append(
                f"would pass with atol={_rounded_up(self.passing_atol):.3g} "
                f"or rtol={_rounded_up(self.passing_rtol):.3g}"
            )
        if self.worst:
            examples = (
                f"{list(at)} {got:.6g} for {wanted:.6g} ({difference:+.3g})"
                for at, wanted, got, difference in self.worst
            )
            parts.append("worst " + ", ".join(examples))
        return "; ".join(parts)


_HEADLINES = {
    "all_zero": "the candidate is all zero",
    "nonfinite": "NaN or Inf",
    "tolerance": "not close",
}


class MismatchError(LayerdiffError, AssertionError):
    """Raised by `assert_close`. `mismatch` holds the diagnostics."""

    mismatch: Mismatch


def diagnose_mismatch(
    reference: Any,
    candidate: Any,
    *,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    max_err_ratio: float = 0.0,
    equal_nan: bool = False,
    examples: int = 5,
    sample: int | None = None,
) -> Mismatch:
    """Describe how `candidate` differs. With `sample`, look at that many seeded random elements."""
    check_tolerances(rtol=rtol, atol=atol, max_err_ratio=max_err_ratio, examples=examples)
    if sample is not None and sample < 1:
        raise ValueError(f"sample is {sample}. Give 1 or more, or None for every element.")
    left, right = Operand(reference, "reference"), Operand(candidate, "candidate")
    first, second = (Side(side.shape, side.dtype, side.size) for side in (left, right))
    result = Mismatch(first, second, rtol, atol)
    if (left.shape, left.width) != (right.shape, right.width):
        result.findings.append("shape")
        return result

    result.sampled = sample is not None and sample < left.size
    worst = np.zeros((4, 0))  # rows: excess over the tolerance, flat index, reference, candidate
    nonfinite = False
    with np.errstate(all="ignore"):
        for indices, wanted, got in _pieces(left, right, sample if result.sampled else None):
            outside = _outside(wanted, got, rtol, atol, equal_nan)
            _add_totals(result, wanted, got)
            indices, wanted, got = indices[outside], wanted[outside], got[outside]
            if len(indices):
                nonfinite |= not (np.isfinite(wanted).all() and np.isfinite(got).all())
                excess = _add_mismatches(result, wanted, got)
                worst = np.hstack([worst, np.stack([excess, indices, wanted, got])])
                worst = worst[:, np.argsort(-worst[0], kind="stable")[:examples]]
    result.mean_abs /= max(result.examined, 1)
    shape = right.data.shape if right.shape else ()
    for _, index, wanted_value, got_value in worst.T.tolist():
        at = tuple(map(int, np.unravel_index(int(index), shape)))
        result.worst.append(Element(at, wanted_value, got_value, got_value - wanted_value))

    if _unwritten(left, right):
        result.findings.append("all_zero")
    if nonfinite:
        result.findings.append("nonfinite")
    if result.err_ratio > max_err_ratio:
        result.findings.append("tolerance")
    return result


def assert_close(
    reference: Any,
    candidate: Any,
    *,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    max_err_ratio: float = 0.0,
    equal_nan: bool = False,
    name: str = "",
) -> None:
    """Raise `MismatchError` unless the tensors are close. Only a failure is diagnosed."""
    __tracebackhide__ = True
    check_tolerances(rtol=rtol, atol=atol, max_err_ratio=max_err_ratio)
    left, right = Operand(reference, "reference"), Operand(candidate, "candidate")
    if (left.shape, left.width) == (right.shape, right.width) and not _unwritten(left, right):
        count = 0
        for wanted, got in zip(left.blocks(), right.blocks(), strict=True):
            outside = _outside(wanted, got, rtol, atol, equal_nan)
            count += int(outside.sum())
            finite = np.isfinite([wanted[outside], got[outside]]).all()
            if count / left.size > max_err_ratio or not finite:
                break
        else:
            return
    mismatch = diagnose_mismatch(
        reference, candidate, rtol=rtol, atol=atol, max_err_ratio=max_err_ratio, equal_nan=equal_nan
    )
    error = MismatchError(f"{name}: {mismatch}" if name else str(mismatch))
    error.mismatch = mismatch
    raise error


def _pieces(left: Operand, right: Operand, sample: int | None) -> Iterator[_Piece]:
    if sample is None:
        start = 0
        for wanted, got in zip(left.blocks(), right.blocks(), strict=True):
            yield np.arange(start, start + len(wanted)), wanted, got
            start += len(wanted)
        return
    # One random element from each of `sample` even stretches. A fixed stride could line up with
    # the row length and see a single column.
    generator = np.random.default_rng(0)
    for start in range(0, sample, BLOCK_ELEMENTS):
        edges = np.arange(start, min(start + BLOCK_ELEMENTS, sample) + 1) * left.size // sample
        indices = generator.integers(edges[:-1], edges[1:])
        yield indices, left.take(indices), right.take(indices)


def _outside(wanted: Floats, got: Floats, rtol: float, atol: float, equal_nan: bool) -> Flags:
    outside = outside_tolerance(wanted, got, rtol, atol)
    return outside & ~(np.isnan(wanted) & np.isnan(got)) if equal_nan else outside


def _unwritten(reference: Operand, candidate: Operand) -> bool:
    """Small reference values would let an untouched output buffer through any atol."""
    return not any(map(np.any, candidate.blocks())) and any(map(np.any, reference.blocks()))


def _add_totals(result: Mismatch, wanted: Floats, got: Floats) -> None:
    result.examined += len(wanted)
    for side, values in ((result.reference, wanted), (result.candidate, got)):
        finite = values[np.isfinite(values)]
        side.nonfinite += len(values) - len(finite)
        side.norm = math.hypot(side.norm, float(np.linalg.norm(finite)))
    error = np.abs(got - wanted)[np.isfinite(wanted) & np.isfinite(got)]
    result.max_abs = max(result.max_abs, float(error.max(initial=0)))
    result.mean_abs += float(error.sum())


def _add_mismatches(result: Mismatch, wanted: Floats, got: Floats) -> Floats:
    """Returns how far each element lies beyond its tolerance."""
    result.mismatched += len(wanted)
    error, size = np.abs(got - wanted), np.abs(wanted)
    needed = np.stack([error - result.rtol * size, (error - result.atol) / size])
    needed[np.isnan(needed)] = np.inf
    result.passing_atol = max(result.passing_atol, float(needed[0].max()))
    result.passing_rtol = max(result.passing_rtol, float(needed[1].max()))
    return np.asarray(needed[0] - result.atol)


def _rounded_up(value: float) -> float:
    """To three digits, so that the printed tolerance really passes."""
    if not 1e-300 < value < math.inf:
        return value
    step = 10.0 ** (math.floor(math.log10(value)) - 2)
    return (math.floor(value / step) + 1) * step
