"""Tests known kinds of bug against a faulty tensor, and keeps those that account for its error."""

import torch

from layerdiff.isolation.causes import attention, formulas, orders, values
from layerdiff.isolation.causes.case import Case
from layerdiff_core.isolation import Cause

_FITS = 0.75  # of the squared error; rounding makes up the rest of a small fault's
_AS_GOOD = 1.5  # times what the best one leaves unexplained
# The most specific first. A gain for each channel also fits zeros, for example.
_TESTS = (
    values.missing_values,
    orders.permuted_channels,
    orders.moved_rows,
    formulas.transposed_weight,
    formulas.other_activation,
    formulas.narrower_dtype,
    values.gains_and_offsets,
    formulas.other_epsilon,
    attention.other_attention,
)


def find_causes(case: Case) -> list[Cause]:
    """The simplest that fits about as well as any, and then any other kind that fits as well."""
    if not (case.got.isfinite().all() and case.expected.isfinite().all()):
        return []
    by_test: list[list[Cause]] = []
    with torch.no_grad():
        for test in _TESTS:
            best: dict[str, Cause] = {}
            for cause in test(case):
                if cause.explained > max(getattr(best.get(cause.pattern), "explained", 0), _FITS):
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
