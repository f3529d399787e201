"""The dispatch mode that turns operators' calls into `OperatorCall`s for a check."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from layerdiff.recorder import session
from layerdiff.rerun import chance
from layerdiff.rerun.operator_call import OperatorCall
from layerdiff.rerun.schemas import KernelMode, facts
from layerdiff.rerun.structure import tensors_in
from layerdiff.tools.checks.check import Check, is_off_limits
from layerdiff.tools.checks.enclosing import Enclosing
from layerdiff_core.config.rules import Rules
from layerdiff_core.interrupts import pass_on_interrupt

_MOST_SHAPES = 100_000
_NOT_NUMERICAL = frozenset(
    {"_local_scalar_dense", "record_stream", "is_pinned", "_pin_memory", "set_", "resize_"}
    | {"_fused_sdp_choice", "is_same_size", "sym_size", "sym_stride", "sym_numel"}
)
_NOT_OPERATORS = ("prim", "profiler")


class _Entered(threading.local):
    is_inside = False


class OperatorWatch:
    def __init__(
        self,
        check: Check,
        model: Module | None,
        *,
        ops: Rules,
        skip: Rules,
        calls: int | None,
        max_elements: int | None,
        objection: Callable[[Any], str | None],
        modules: Rules | None = None,
    ) -> None:
        """`objection` gives a reason to skip an operator, "" to check it, or None to ignore it."""
        for name, value in (("calls", calls), ("max_elements", max_elements)):
            if value is not None and value < 1:
                raise ValueError(f"{name} is {value}. Give 1 or more, or None for no limit.")
        self._check, self._model, self._objection = check, model, objection
        self._ops, self._skip, self._modules = ops, skip, modules
        self._calls, self._max_elements = calls, max_elements
        self._enclosing = Enclosing(model)
        self._spent: Counter[tuple[Any, ...]] = Counter()
        self._seed = 0
        self._entered = _Entered()

    def install_on_thread(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(_Mode(self))

    def install_on_model(self, model: Module, undo: contextlib.ExitStack) -> None:
        """Enter the mode at each call of the model, since a dispatch mode covers one thread."""
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.callback(session.observe(self._observe, module))

    def _observe(self, module: Module, call: Callable[[], Any], *_: Any) -> Any:
        if self._entered.is_inside or is_off_limits():
            return call()
        try:
            self._entered.is_inside = True
            with _Mode(self):
                return call()
        finally:
            self._entered.is_inside = False

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_off_limits() or not self._check._is_due() or not self._is_chosen(op):
            return op(*args, **kwargs)
        try:
            call = self._begin(op, args, kwargs)
        except Exception as error:
            pass_on_interrupt(error)
            call = None
            self._check._error("", facts(op).label, error)
        result = op(*args, **kwargs)
        if call is not None:
            with self._check._working(call.module, call.op):
                call.finish(result)
                if (precise := self._check._judge(call)) is not None:
                    call.substitute(precise)
        return result

    def _is_chosen(self, op: Any) -> bool:
        known = facts(op)
        if known.is_view or known.name in _NOT_NUMERICAL or op.namespace in _NOT_OPERATORS:
            return False
        return self._ops.matches(known.family)

    def _begin(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OperatorCall | None:
        place = self._enclosing.find() if self._modules else None
        if self._modules and place and not self._is_inside(self._modules, *place):
            return None
        reason = self._reason_to_skip(op, args, kwargs)
        if reason != "":
            if reason:
                self._check._skip("", facts(op).label, reason)
            return None
        call = None
        module, cls = place or self._enclosing.find()
        with self._check._working(module, facts(op).label):
            self._seed += 1
            call = OperatorCall(op, args, kwargs, self._max_elements, self._seed)
            call.module, call.cls = module, cls
        return call

    def _is_inside(self, rules: Rules, path: str, cls: str) -> bool:
        parts = path.split(".")
        outer = (".".join(parts[:count]) for count in range(1, len(parts)))
        return rules.matches(path, cls) or any(map(rules.matches, outer))

    def _reason_to_skip(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        known = facts(op)
        if (objection := self._objection(op)) != "":
            return objection
        if self._skip.matches(known.family) or self._skip.matches(known.label):
            return "it is on the skip list"
        if known.leaves_unwritten:
            return "its result is uninitialized"
        if chance.is_random(op, args, kwargs):
            return "it is random"
        if self._calls is None:
            return ""
        tensors = (t for t in tensors_in((args, kwargs)) if not t.is_nested)
        key = op, *((tensor.dtype, *map(str, tensor.shape)) for tensor in tensors)
        if len(self._spent) > _MOST_SHAPES:  # decoding makes a new shape at every step
            self._spent.clear()
        self._spent[key] += 1
        return "the budget for this operator and shape is spent" * (self._spent[key] > self._calls)


class _Mode(KernelMode):
    def __init__(self, watch: OperatorWatch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else compiled code would run eagerly, and round differently

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._watch.run(op, args, kwargs)
