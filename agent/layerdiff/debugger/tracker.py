"""Follows the running modules between start() and stop(), for operators and backward passes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from layerdiff.capture.state.threads import thread
from layerdiff.debugger import operators
from layerdiff.debugger.backward import BackwardCall, BackwardPass, next_node
from layerdiff.debugger.choice import OperatorChoice
from layerdiff.debugger.config import Config
from layerdiff.debugger.watchlist import Role, Watchlist
from layerdiff.recorder import session
from layerdiff_core.notices import warning_of_errors


@dataclass(slots=True)
class _Running:
    path: str
    role: Role
    backward: BackwardCall | None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.running: list[_Running] = []
        self.backward: BackwardPass | None = None
        self.keeps_mode = False  # this thread records operators outside models too


class Tracker:
    def __init__(self, config: Config, watchlist: Watchlist, outside_models: bool) -> None:
        self._config, self._watchlist = config, watchlist
        self.records_forward = config.records("forward")
        self.saw_backward = False
        self._has_operators = config.level in ("L1", "mix")
        self._operators = OperatorChoice(config.list, config.scope)
        self._here = _ThreadState()
        self._is_open, self._stop_observing = True, session.observe(self._observe)
        if self._has_operators:
            operators.mode.observer = self
            self._here.keeps_mode = outside_models
            if outside_models:
                operators.mode.enter_here()

    def close(self) -> None:
        self._is_open = False
        self._stop_observing()
        operators.mode.observer = None
        operators.mode.leave_here()

    def sees_operators(self) -> bool:
        inside = bool(thread.tape and self._here.running)
        outside = thread.tape is None and self._here.keeps_mode
        return (inside or outside) and not session.is_capturing()

    def choose_operator(self, name: str) -> str | None:
        running = self._here.running
        if any(each.role.is_unit for each in running):
            return None
        in_scope = running[-1].role.in_scope if running else not self._watchlist.has_scope
        by_owner = in_scope and any(each.role.listed for each in running)
        if not self._operators.chooses(name, in_scope, by_owner):
            return None
        return f"{running[-1].path if running else ''}:{name}"

    def follow_backward(self, call: BackwardCall, args: tuple[Any, ...], output: Any) -> None:
        if not (torch.is_grad_enabled() and self._config.records("backward")):
            return
        here = self._here
        if here.backward is None or (here.backward.has_run and not here.running):
            here.backward = BackwardPass(self._wants_backward)
        # This uses autograd's private numbering of nodes.
        with warning_of_errors("backward", "A backward pass is not recorded"):
            here.backward.follow(call, args, output)
        parent = next((each.backward for each in reversed(here.running) if each.backward), None)
        (parent.children if parent else here.backward.outermost).append(call)

    def _wants_backward(self) -> bool:
        self.saw_backward = True
        return self._is_open

    def _observe(self, module: Module, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        info = thread.tape.infos.get(id(module)) if thread.tape else None
        if info is None or (role := self._watchlist.role(module)) is None:
            return call()
        here = self._here
        if not here.running:
            if here.backward is not None and here.backward.has_run:
                here.backward = None
            if self._has_operators:
                operators.mode.enter_here()
        backward = None
        inside_unit = any(each.role.is_unit for each in here.running)
        if role.is_unit or (role.recorded and not inside_unit):
            backward = BackwardCall(info.path, info.cls, next_node())
        outer, output = here.running, None
        try:
            here.running = [*outer, _Running(info.path, role, backward)]
            output = call()
        finally:
            here.running = outer
            if backward is not None:
                self.follow_backward(backward, args, output)
            if self._has_operators and not outer and not here.keeps_mode:
                operators.mode.leave_here()
        return output
