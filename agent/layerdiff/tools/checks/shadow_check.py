"""`shadow`: each module against a reference, on the same inputs."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.nn import Module

from layerdiff.rerun.call import Call, Products
from layerdiff.rerun.module_call import ModuleCall
from layerdiff.rerun.stand_in import hooks_of
from layerdiff.tools import analysis_hooks
from layerdiff.tools.checks import judge, options
from layerdiff.tools.checks.check import Check, Place, StepChoice, Tolerance
from layerdiff.tools.checks.module_watch import ModuleWatch, Role, roles
from layerdiff.tools.checks.outcome import Outcome
from layerdiff_core.config.rules import Rules
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.models.report import OperatorClass

Function = Callable[..., Any]
Reference = Module | Function | Mapping[str, Function] | None

MODES = ("observe", "replace")


def shadow(
    model: Module,
    modules: options.RuleText = "*",
    *,
    reference: Reference = None,
    mode: str = "observe",
    classes: Mapping[str, OperatorClass] | None = None,
    steps: StepChoice = None,
    tolerance: Tolerance = None,
    log: Place = None,
    reproducers: Place = None,
) -> Check:
    """Run each chosen module again through a reference, in higher precision.

    `reference` is a model with the same names, a function, or a dict from rules to functions. A
    function whose first parameter is `module` or `self` is given the module too. Without one, the
    reference is the module's `forward_native`, or else its class's `forward`.
    """
    rules = options.parse_rules(modules)
    options.require_match(model, rules)
    check = _Shadow(
        steps=steps, tolerance=tolerance, log=log, reproducers=reproducers, classes=classes
    )
    check.configure(
        model, rules, reference, options.one_of(mode, MODES, "shadow mode") == "replace"
    )
    return check


class _Shadow(Check):
    name = "shadow"

    def configure(self, model: Module, rules: Rules, reference: Reference, replaces: bool) -> None:
        self._model, self._replaces = model, replaces
        self._sources: dict[str, Module] = {}
        self._functions: list[tuple[Rules, Function]] = []
        if isinstance(reference, Module):
            self._sources = dict(reference.named_modules(remove_duplicate=False))
            _require_shared_names(model, rules, self._sources)
        elif isinstance(reference, Mapping):
            self._functions = [(Rules.parse(r), _with_module(f)) for r, f in reference.items()]
            for each, _ in self._functions:
                options.require_match(model, each)
        elif reference is not None:
            self._functions = [(rules, _with_module(reference))]
        self._roles = roles(model, rules, lambda *module: self._function(*module) is not None)

    def _install(self, undo: contextlib.ExitStack) -> None:
        ModuleWatch(self, self._model, self._roles).install(undo)
        chosen = [path for path, role in self._roles.items() if role == Role.CHOSEN]
        undo.enter_context(analysis_hooks.shadowed(map(self._model.get_submodule, chosen)))

    def _function(self, path: str, module: Module) -> Function | None:
        cls = type(module).__name__
        return next((f for rules, f in reversed(self._functions) if rules.matches(path, cls)), None)

    def _examine(self, call: Call) -> Outcome:
        assert isinstance(call, ModuleCall)
        call.source = self._sources.get(call.module, call.target)
        call.function = self._function(call.module, call.target)
        # weight_norm and pruning compute the weight in a pre-hook.
        call.hooks = hooks_of(call.source, lambda home: home.startswith("torch.nn.utils"))
        output, exact = call.run(replace(self._trusted, wide=True), call.children)
        call.exact = exact
        if self._roles[call.module] == Role.CHOSEN:
            analysis_hooks.analyze(
                call.module, call.target, self._step, call.args, call.kwargs, call.output, output
            )
        spoiled = judge.nonfinite_outcome(call)
        outcome = judge.assess(call, call.products, self._trusted, exact)
        return spoiled if spoiled and outcome.passed else outcome

    def _replacement(self, call: Call, outcome: Outcome) -> Products | None:
        if not self._replaces:
            return None
        assert isinstance(call, ModuleCall)
        # Rerun the children of a failed module too, since it gave them wrong inputs.
        stale = call.children and not outcome.passed
        return call.whole_result(replace(self._trusted, wide=True)) if stale else call.exact


def _with_module(function: Function) -> Function:
    """The function, in the form that takes the module first."""
    if not callable(function):
        raise TypeError(
            f"The reference is a {type(function).__name__}. "
            "Give a model, a function, or a dict from rules to functions."
        )
    if isinstance(function, Module):
        return lambda module, *args, **kwargs: function.forward(*args, **kwargs)
    try:
        first = next(iter(inspect.signature(function).parameters), "")
    except (TypeError, ValueError) as error:  # built in
        pass_on_interrupt(error)
        first = ""
    if first in ("module", "self"):
        return function
    return lambda module, *args, **kwargs: function(*args, **kwargs)


def _require_shared_names(model: Module, rules: Rules, sources: dict[str, Module]) -> None:
    chosen = [path for path, m in model.named_modules() if rules.matches(path, type(m).__name__)]
    if any(chosen) and not any(path in sources for path in chosen if path):
        raise ValueError(
            f"The reference model has none of the chosen modules, such as {chosen[-1]!r}. Give a "
            "model with the same names, or a dict such as {rule: module} to use it for those."
        )
