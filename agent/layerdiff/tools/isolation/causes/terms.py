"""A sum with a term that is missing or has another weight, and weights with other zero points."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from layerdiff.tools.isolation.causes.case import Case
from layerdiff_core.models.isolation import Cause

_NEAR = 0.06  # to a whole multiple
_LOW_RANK = 0.5  # of the most that the rows could have


def other_terms(case: Case) -> Iterator[Cause]:
    if (adapter := _adapter_term(case)) is not None:
        factor = case.factor_of(adapter)
        words = f"the adapter's term is scaled by {1 + factor:.3g}"
        words = "the adapter's term is missing" if abs(1 + factor) < _NEAR / 2 else words
        yield case.cause("adapter_scale", words, case.expected + factor * adapter)
        return
    # A term that is all but the whole sum would only restate a gain.
    terms = [term for term in case.terms if not _is_parallel(case, term.rows, case.expected)]
    for term in terms:
        factor, name = case.factor_of(term.rows), term.name
        if abs(abs(factor) - 1) < _NEAR:
            pattern = "missing_term" if factor < 0 else "extra_term"
            words = f"{name} is {'left out of the sum' if factor < 0 else 'added once too often'}"
            yield case.cause(pattern, words, case.expected + round(factor) * term.rows)
        else:
            words = f"{name} is added with a weight that differs by {factor:+.3g}"
            yield case.cause("term_scale", words, case.expected + factor * term.rows)


def other_zero_points(case: Case) -> Iterator[Cause]:
    """Every weight is then off by a whole number of its group's steps."""
    if case.step_product is not None:
        factor = case.factor_of(case.step_product)
        if (steps := round(factor)) and abs(factor - steps) < 0.3 * abs(steps):
            about = "about " * (abs(steps) > 2)
            words = (
                f"its zero points are off by {about}{abs(steps)}: every weight is that many steps"
            )
            words += " too low" if steps < 0 else " too high"
            yield case.cause("zero_point", words, case.expected + factor * case.step_product)


def other_ids(case: Case) -> Iterator[Cause]:
    """For integers, such as a router's picks."""
    count = float(torch.maximum(case.got, case.expected).max()) + 1
    for shift in (-2, -1, 1, 2):
        for guess in (case.expected + shift, (case.expected + shift) % count):
            rows = (guess.sort(1).values == case.got.sort(1).values).all(1)
            share = float(rows[(case.got != case.expected).any(1)].double().mean())
            words = f"each id is shifted by {shift:+d}"
            yield Cause(pattern="shifted_ids", description=words, explained=share)


def _adapter_term(case: Case) -> Tensor | None:
    """What the baseline adds to a base layer's output, if that is an adapter's work."""
    for base in (term for term in case.terms if not term.is_input):
        rest = case.expected - base.rows
        is_named = case.has_adapter and not re.search("(?i)lora|adapter", base.name)
        if is_named or (_has_low_rank(rest) and not _has_low_rank(base.rows)):
            # The adapter's own output, where it was recorded, is free of the sum's rounding.
            for own in (term.rows for term in case.terms if _is_parallel(case, term.rows, rest)):
                return own * (own * rest).sum() / own.square().sum()
            return rest
    return None


def _is_parallel(case: Case, first: Tensor, second: Tensor) -> bool:
    a, b = ((x * case.row_weights).flatten() for x in (first, second))
    return bool(torch.cosine_similarity(a, b, dim=0).abs() > 0.995)


def _has_low_rank(rows: Tensor) -> bool:
    if min(rows.shape) < 16:
        return False
    # Repeated tokens make any first layer's rows alike, so each distinct row counts once.
    distinct = rows[:512].unique(dim=0)
    energy = (
        torch.linalg.svdvals(distinct / distinct.norm(dim=1, keepdim=True).clamp_min(1e-30)) ** 2
    )
    return bool(energy[: int(_LOW_RANK * len(energy))].sum() > 0.998 * energy.sum())
