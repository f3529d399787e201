"""Whether a call's error is more than rounding explains. All three checks ask it here."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from layerdiff.rerun.call import Call, Products, Way
from layerdiff.rerun.choices import Choices
from layerdiff.rerun.copies import same_bits
from layerdiff.rerun.errors import Unchecked
from layerdiff.rerun.precision import WIDENED
from layerdiff.tools.checks.outcome import Outcome
from layerdiff.tools.checks.row_error import as_rows, row_errors
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.numerics.formulas import Floats

Errors = dict[str, Floats]  # by product, one value a row
Limit = Callable[[str, float], Floats | float]  # of a product's name and its tolerance

_DRAWS = 4
# Allow this many times the error that rounding the inputs causes.
_CONDITION_MARGIN = 4
# The reference's own code may be this many tolerances off in the call's precision: a long formula
# rounds many times. Beyond that, the formula is unstable.
_OWN_CODE_MARGIN = 2
_GRADIENT_MARGIN = 8  # the gradient of a softmax is a difference of near equals

NOT_REPEATABLE = "changes from one run to the next"


def assess(call: Call, observed: Products, way: Way, exact: Products | None = None) -> Outcome:
    """Compare `observed` with the call run `way` in higher precision, which may be at hand."""
    way = replace(way, wide=True)
    exact = call.rerun(way) if exact is None else exact
    outcome = compare(call, observed, exact)
    if outcome.passed or not outcome.rows:
        return outcome

    # Attention over large scores, or a sum that cancels, amplifies rounding. Measure by how much.
    narrow_choices = Choices()
    narrow_way = replace(way, wide=False, choices=narrow_choices)
    if not way.reference:
        narrow_way = replace(narrow_way, on_cpu=False)
    try:
        narrow = call.rerun(narrow_way)
    except RuntimeError as error:  # a reference need not work in low precision
        pass_on_interrupt(error)
        if not way.reference:
            raise
        narrow = {}
    if not way.reference and not (repeat := compare(call, observed, narrow)).passed:
        return replace(repeat, cause=NOT_REPEATABLE)
    # Another precision draws other random numbers, and then only `narrow` is comparable.
    if call.drew_random and narrow and (outcome := compare(call, observed, narrow)).passed:
        return outcome
    if narrow_choices:
        exact = call.rerun(replace(way, choices=Choices(narrow_choices)))
    own = errors_between(call, narrow, exact)
    moved: Errors = {}
    margin = _GRADIENT_MARGIN if call.is_gradient else _OWN_CODE_MARGIN

    def limit(name: str, tolerance: float) -> Floats:
        explained = tolerance + _CONDITION_MARGIN * _finite(moved.get(name, 0.0))
        like_reference = 2 * _finite(own.get(name, 0.0))
        if tolerance:
            like_reference = np.minimum(like_reference, margin * tolerance)
        return np.maximum(explained, like_reference)

    for draw in range(_DRAWS):
        if (outcome := compare(call, observed, exact, limit)).passed:
            return outcome
        # Let half of the draws make their own choices, to find the rows with a near tie.
        choices = None if draw % 2 else Choices(narrow_choices)
        jittered = call.rerun(replace(way, jitter=draw, choices=choices))
        for name, errors in errors_between(call, jittered, exact).items():
            moved[name] = np.maximum(moved.get(name, errors), errors)
    return compare(call, observed, exact, limit)


def compare(call: Call, observed: Products, exact: Products, limit: Limit | None = None) -> Outcome:
    """The worst row of the products that both have."""
    outcomes = []
    for name, tensor in observed.items():
        if name in exact and tensor.shape != exact[name].shape:
            shapes = f"has shape {list(tensor.shape)}, and should have {list(exact[name].shape)}"
            return Outcome(False, name, error=float("inf"), cause=shapes)
    for name, errors in errors_between(call, observed, exact).items():
        tolerance = call.precision.tolerance(observed[name].dtype)
        allowed = limit(name, tolerance) if limit else tolerance
        limits = np.broadcast_to(allowed, errors.shape)
        with np.errstate(all="ignore"):
            row = int(np.where(errors > 0, errors / limits, 0).argmax())
        failed = int((errors > limits).sum())
        pair = as_rows(exact[name])[row], as_rows(observed[name])[row]
        worst = float(errors[row]), float(limits[row])
        outcomes.append(Outcome(not failed, name, row, *worst, failed, len(errors), pair=pair))
    if not outcomes:
        raise Unchecked("it has no result that the rerun also has")
    return max(outcomes, key=lambda outcome: outcome.severity)


def errors_between(call: Call, observed: Products, exact: Products) -> Errors:
    if call.is_gradient:
        observed = _without_vanishing(call, observed, exact)
    return {
        name: _errors(tensor, exact[name], call)
        for name, tensor in observed.items()
        if name in exact and tensor.shape == exact[name].shape and tensor.numel()
    }


def nonfinite_outcome(call: Call) -> Outcome | None:
    """A failure if the call made NaN or +Inf from finite inputs, which a rerun might do as well."""
    floats = {name: t for name, t in call.products.items() if t.dtype in WIDENED and t.numel()}
    spoiled = [name for name, tensor in floats.items() if not tensor.max() < float("inf")]
    if not spoiled:
        return None
    if all(tensor.isfinite().all() for tensor in call.inputs() if tensor.dtype in WIDENED):
        cause = "holds NaN or Inf, although every input is finite"
        return Outcome(False, spoiled[0], error=float("inf"), cause=cause)
    require_numbers(call)
    return None


def require_numbers(call: Call) -> None:
    """Skip a call whose NaN came from its inputs, since that shows nothing about the call."""
    output = call.products.get("output")
    if output is None or output.dtype not in WIDENED or not output.numel():
        return
    if output.isnan().all() and not all(
        t.isfinite().all() for t in call.inputs() if t.dtype in WIDENED
    ):
        raise Unchecked("its inputs already hold NaN or Inf")


def _without_vanishing(call: Call, observed: Products, exact: Products) -> Products:
    """Leave out gradients that are tiny beside the others, such as a single token's query."""

    def size(tensor: Tensor) -> float:
        return float(tensor.abs().max()) if tensor.numel() else 0.0

    noise = max(map(size, exact.values()), default=0) * call.precision.tolerance(torch.float64)
    return {
        name: tensor
        for name, tensor in observed.items()
        if not (size(tensor) < noise and size(exact.get(name, tensor)) < noise)
    }


def _errors(observed: Tensor, exact: Tensor, call: Call) -> Floats:
    if same_bits(observed, exact):
        return np.zeros(len(as_rows(observed)))
    if call.op and observed.dtype == torch.float16:
        # For a single operator, Inf is the right rounding of a result that is out of range.
        rounded = exact.to(observed.dtype)
        exact = torch.where(rounded.isinf(), rounded, exact)
    return row_errors(observed, exact, call.precision.coarsest, call.is_gradient)


def _finite(errors: Floats | float) -> Floats:
    return np.where(np.isfinite(errors), errors, 0)
