"""`check_ops`: each torch operator against the CPU, in higher precision."""

import contextlib
from typing import Any

from torch.nn import Module

from layerdiff.rerun.call import Call, Way
from layerdiff.rerun.schemas import facts
from layerdiff.rerun.trusted import registered_reference
from layerdiff.tools.checks import judge, options
from layerdiff.tools.checks.check import Check, Place, StepChoice, Tolerance
from layerdiff.tools.checks.operator_watch import OperatorWatch
from layerdiff.tools.checks.outcome import Outcome


def check_ops(
    model: Module | None = None,
    *,
    ops: options.RuleText = "*",
    skip: options.RuleText = "",
    calls: int | None = 10,
    max_elements: int | None = 1 << 20,
    steps: StepChoice = None,
    tolerance: Tolerance = None,
    log: Place = None,
    reproducers: Place = None,
) -> Check:
    """Check the operators that run on this thread, or those of `model` on any thread.

    Each operator is checked for its first `calls` calls with each shape. Of a tensor with more
    than `max_elements`, some rows and columns are checked.
    """
    if model is not None and not isinstance(model, Module):
        raise TypeError(f"The model is a {type(model).__name__}. Choose operators with ops=.")
    check = _OperatorCheck(steps=steps, tolerance=tolerance, log=log, reproducers=reproducers)
    check.model = model
    check.watch = OperatorWatch(
        check,
        model,
        ops=options.parse_operator_rules(ops),
        skip=options.parse_operator_rules(skip),
        calls=calls,
        max_elements=max_elements,
        objection=_lacks_reference,
    )
    return check


def _lacks_reference(op: Any) -> str:
    if facts(op).is_aten or registered_reference(op):
        return ""
    return "it is a custom operator with no reference; see register_reference"


class _OperatorCheck(Check):
    name = "check_ops"
    _trusted = Way(reference=True, on_cpu=True)
    model: Module | None
    watch: OperatorWatch

    def _install(self, undo: contextlib.ExitStack) -> None:
        if self.model is None:
            self.watch.install_on_thread(undo)
        else:
            self.watch.install_on_model(self.model, undo)
            self._count_passes(self.model, undo)

    def _examine(self, call: Call) -> Outcome:
        judge.require_numbers(call)
        return judge.assess(call, call.products, self._trusted)
