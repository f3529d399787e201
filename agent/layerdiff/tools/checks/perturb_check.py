"""`perturb`: each module or operator against itself, on a slightly different input."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import Module

from layerdiff.rerun.call import Call, Products, Way
from layerdiff.rerun.copies import same_bits
from layerdiff.rerun.errors import Unchecked
from layerdiff.rerun.module_call import GradientCall, ModuleCall
from layerdiff.rerun.precision import WIDENED
from layerdiff.rerun.stand_in import hooks_of
from layerdiff.tools.checks import judge, options
from layerdiff.tools.checks.check import Check, Place, StepChoice, Tolerance
from layerdiff.tools.checks.module_watch import ModuleWatch, roles
from layerdiff.tools.checks.operator_watch import OperatorWatch
from layerdiff.tools.checks.outcome import Outcome
from layerdiff.tools.checks.perturbations import CHANGES
from layerdiff.tools.checks.preheat import DEFAULT_STEPS, Preheat
from layerdiff_core.config.rules import Rules

MODES = ("add_noise", "bit_noise", "change_value", "improve_precision", "no_change", "to_cpu")
_PRECISE_MODES = ("improve_precision", "to_cpu")
# Allow this many steps of the dtype. A well-conditioned result moves as its input did.
_STEPS_MOVED = 2
_OPERATOR_CALLS = 10
_OPERATOR_ELEMENTS = 1 << 20


def perturb(
    model: Module,
    modules: options.RuleText = "*",
    *,
    mode: str = "improve_precision",
    handler: str = "check",
    level: str = "module",
    stage: str = "forward",
    preheat: bool | int = False,
    ops: options.RuleText = "*",
    steps: StepChoice = None,
    tolerance: Tolerance = None,
    log: Place = None,
    reproducers: Place = None,
) -> Check:
    """Look for unstable or nondeterministic code. docs/checks.md describes the modes.

    With `handler="fix"` the precise result goes downstream. `level="op"` checks the operators
    that `ops` chooses inside the modules. `preheat` is True or a number of steps.
    """
    rules = options.parse_rules(modules)
    options.require_match(model, rules)
    plan = _Plan(
        mode=options.one_of(mode, MODES, "perturbation mode"),
        fixes=options.one_of(handler, ("check", "fix"), "handler") == "fix",
        by_operator=options.one_of(level, ("module", "op", "operator"), "level") != "module",
        backward=options.one_of(stage, ("forward", "backward"), "stage") == "backward",
    )
    if plan.fixes and (plan.mode not in _PRECISE_MODES or plan.backward):
        raise ValueError(
            f'The handler "fix" has no precise result to send with mode "{plan.mode}" in the '
            f"{stage} stage. Use improve_precision or to_cpu, in the forward stage."
        )
    labels = {"pert_mode": plan.mode, "stage": "backward" if plan.backward else "forward"}
    check = _Perturb(
        steps=steps, tolerance=tolerance, log=log, reproducers=reproducers, labels=labels
    )
    check.configure(model, rules, options.parse_operator_rules(ops), plan, preheat)
    return check


@dataclass(frozen=True)
class _Plan:
    mode: str
    fixes: bool
    by_operator: bool
    backward: bool


class _Perturb(Check):
    name = "perturb"

    def configure(self, model: Module, rules: Rules, ops: Rules, plan: _Plan, preheat: int) -> None:
        self._model, self._rules, self._ops, self._plan = model, rules, ops, plan
        self._trusted = Way(on_cpu=plan.mode == "to_cpu")
        self._preheat = Preheat(DEFAULT_STEPS if preheat is True else preheat)

    def _install(self, undo: contextlib.ExitStack) -> None:
        plan = self._plan
        if not plan.by_operator:
            ModuleWatch(self, self._model, roles(self._model, self._rules)).install(undo)
            return
        watch = OperatorWatch(
            self,
            self._model,
            ops=self._ops,
            skip=options.parse_rules(""),
            calls=None if plan.fixes else _OPERATOR_CALLS,
            max_elements=None if plan.fixes else _OPERATOR_ELEMENTS,
            objection=self._objection,
            modules=None if plan.backward or self._rules.text == "*" else self._rules,
        )
        if plan.backward:  # it runs outside any module
            watch.install_on_thread(undo)
        else:
            watch.install_on_model(self._model, undo)
        self._count_passes(self._model, undo)

    def _objection(self, op: Any) -> str | None:
        in_backward = torch._C._current_graph_task_id() != -1
        return "" if in_backward == self._plan.backward else None

    def _examine(self, call: Call) -> Outcome:
        if isinstance(call, ModuleCall):
            _adopt_hooks(call)
            call = GradientCall(call) if self._plan.backward else call
        if spoiled := judge.nonfinite_outcome(call):
            return spoiled
        if self._plan.mode == "no_change":
            return _repeat(call)
        if self._preheat.wants(call, self._step):
            opinion = judge.assess(call, call.products, Way(on_cpu=True))
            if not opinion.passed:
                return opinion
            outcome = self._perturbed(call)
            if outcome.passed:
                self._preheat.learn(call, outcome.error)
            return outcome
        if self._preheat.limit(call) > call.precision.tolerance(call.precision.coarsest):
            call.precision = replace(call.precision, fixed=self._preheat.limit(call))
        return self._perturbed(call)

    def _perturbed(self, call: Call) -> Outcome:
        if self._plan.mode in _PRECISE_MODES:
            return _as_unstable(judge.assess(call, call.products, self._trusted))
        if not any(tensor.dtype in WIDENED for tensor in call.inputs()):
            raise Unchecked("it has no floating input to perturb")
        way = Way(change=CHANGES[self._plan.mode])
        moved = call.rerun(way)
        if self._plan.mode != "change_value":
            room = _STEPS_MOVED * torch.finfo(call.precision.coarsest).eps
            outcome = judge.compare(call, call.products, moved, lambda _, limit: limit + room)
            if outcome.passed:
                return outcome
        # The perturbation moved the true result too, so judge against a run in higher precision.
        outcome = judge.assess(call, moved, way)
        if outcome.passed:
            outcome = max(
                outcome, judge.assess(call, call.products, Way()), key=lambda o: o.severity
            )
        return _as_unstable(outcome)

    def _replacement(self, call: Call, outcome: Outcome) -> Products | None:
        if not self._plan.fixes:
            return None
        way = replace(self._trusted, wide=True)
        return call.rerun(way) if outcome.passed and not call.op else call.whole_result(way)


def _as_unstable(outcome: Outcome) -> Outcome:
    return replace(outcome, cause=outcome.cause or "differs from a run in higher precision")


def _repeat(call: Call) -> Outcome:
    """Any bit that changes between runs is a failure."""
    way = Way(redraw=True)
    again = call.rerun(way)
    outcome = judge.compare(call, call.products, again)
    if outcome.passed and outcome.error:
        # A copy is aligned otherwise than its original, and that alone can change the last bit.
        # So for a difference this small, reruns must also differ among themselves.
        repeats = (judge.compare(call, again, call.rerun(way), lambda *_: 0.0) for _ in range(3))
        outcome = next((repeat for repeat in repeats if not repeat.passed), outcome)
    return replace(outcome, cause=judge.NOT_REPEATABLE)


def _adopt_hooks(call: ModuleCall) -> None:
    """Rerun the user's hooks only if they change the result, so a logging hook runs once."""
    hooks = hooks_of(call.target, lambda home: not home.startswith(("layerdiff.", "transformers.")))
    if any(hooks):
        bare = call.rerun(Way())
        if not all(same_bits(t, bare.get(name, t)) for name, t in call.products.items()):
            call.hooks = hooks
