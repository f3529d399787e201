"""Tests known kinds of bug against a faulty tensor, and keeps those that account for its error."""

import torch

from layerdiff.tools.isolation.causes import attention, formulas, orders, terms, values
from layerdiff.tools.isolation.causes.case import Case
from layerdiff_core.models.isolation import Cause

# Of the squared error. A cause must leave no more than rounding does, or another could fit better.
_FITS, _FITS_WITH_ROUNDING = 0.95, 0.75
_ROUNDINGS = 3.0  # that separate two kernels, in units of roundoff
_SHAPES = ("gain", "offset", "zeroed", "stale", "permuted", "term_", "shifted_rows", "rows_of")
_AS_GOOD = 1.5  # times what the best one leaves unexplained
# The most specific first. A gain for each channel also fits zeros, for example.
_TESTS = (
    values.missing_values,
    orders.permuted_channels,
    orders.moved_rows,
    terms.other_zero_points,
    formulas.transposed_weight,
    formulas.other_activation,
    formulas.narrower_dtype,
    values.gains_and_offsets,
    terms.other_terms,
    values.other_limits,
    formulas.other_epsilon,
    formulas.other_norm,
    attention.other_attention,
)


def find_causes(case: Case) -> list[Cause]:
    """Return the simplest cause that fits about as well as any, and one more that does too."""
    if not (case.got.isfinite().all() and case.expected.isfinite().all()):
        return []
    by_test: list[list[Cause]] = []
    with torch.no_grad():
        least = _least_share(case)
        for test in _TESTS if case.dtype.is_floating_point else (terms.other_ids,):
            best: dict[str, Cause] = {}
            for cause in test(case):
                if cause.explained > max(getattr(best.get(cause.pattern), "explained", 0), least):
                    best[cause.pattern] = cause
            by_test.append(list(best.values()))
            if test in _TESTS[:3] and any(cause.explained > 0.995 for cause in best.values()):
                break
    left = min((1 - cause.explained for causes in by_test for cause in causes), default=0.0)
    good = ([c for c in causes if 1 - c.explained <= _AS_GOOD * left + 1e-4] for causes in by_test)
    found = [causes[0] for causes in good if causes]
    # A value for each channel or head is a description, where another test has found a reason.
    reasons = [cause for cause in found if "_per_" not in cause.pattern]
    return (reasons or found)[:2]


def is_reason(cause: Cause) -> bool:
    """Whether it says why the tensor is wrong. The others say only what its error looks like."""
    return not cause.pattern.startswith(_SHAPES)


def _least_share(case: Case) -> float:
    if case.step_product is not None:  # its format's own error is left over
        return _FITS_WITH_ROUNDING
    error = ((case.got - case.expected) * case.row_weights)[case.affected].square().sum(1).mean()
    return max(_FITS - float((_ROUNDINGS * case.roundoff) ** 2 / error), _FITS_WITH_ROUNDING)
