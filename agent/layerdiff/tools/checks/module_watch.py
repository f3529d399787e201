"""Turns the calls of the chosen modules into `ModuleCall`s for a check."""

import contextlib
import enum
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from layerdiff.recorder import session
from layerdiff.rerun.errors import Unchecked
from layerdiff.rerun.module_call import ModuleCall
from layerdiff.rerun.stand_in import refusal
from layerdiff.tools.checks.check import Check, is_off_limits
from layerdiff_core.config.rules import Rules


class Role(enum.IntEnum):
    FOLLOWED = 0  # only so that its parent can be judged alone
    INNER = 1  # inside a chosen module: checked too, and reported only if it fails
    CHOSEN = 2


def roles(
    model: Module, rules: Rules, is_unit: Callable[[str, Module], bool] = lambda *_: False
) -> dict[str, Role]:
    """Each watched module's role, by path. A unit's parts are left out unless chosen."""
    not_excluded = Rules.parse(f"*,{rules.text}")
    found: dict[str, Role] = {}
    opened: set[str] = set()
    for path, module in model.named_modules():
        cls = type(module).__name__
        if rules.matches(path, cls):
            found[path] = Role.CHOSEN
        elif path and path.rpartition(".")[0] in opened:
            found[path] = Role.INNER if not_excluded.matches(path, cls) else Role.FOLLOWED
        if path in found and not is_unit(path, module):
            opened.add(path)
    return found


class _Running(threading.local):
    call: ModuleCall | None = None  # the innermost that is watched


class ModuleWatch:
    def __init__(self, check: Check, model: Module, roles: dict[str, Role]) -> None:
        self._check, self._model, self._roles = check, model, roles
        self._running = _Running()

    def install(self, undo: contextlib.ExitStack) -> None:
        for path, role in self._roles.items():
            module = self._model.get_submodule(path)
            if not isinstance(module, torch.jit.ScriptModule):
                undo.callback(session.observe(partial(self._observe, path, role), module))
            elif role == Role.CHOSEN:
                self._check._skip(path, "", "it is compiled by TorchScript")
        self._check._count_passes(self._model, undo)

    def _observe(
        self, path: str, role: Role, module: Module, run: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        if is_off_limits() or not self._check._is_due():
            return run()
        call, parent = None, self._running.call
        with self._check._working(path):
            whole = role != Role.FOLLOWED and not refusal(module)
            call = ModuleCall(module, path, args, kwargs, whole)
        try:
            self._running.call = call
            output = run()
        finally:
            self._running.call = parent
        if call is None:
            return output
        with self._check._working(path):
            call.finish(output)
            try:
                if role != Role.FOLLOWED and (replacement := self._judge(call, role)) is not None:
                    output = replacement
            finally:
                if parent:
                    parent.children.append(call.exchange())
        return output

    def _judge(self, call: ModuleCall, role: Role) -> Any:
        if reason := refusal(call.target):
            raise Unchecked(reason)
        precise = self._check._judge(call, quiet=role == Role.INNER)
        return None if precise is None else call.substitute(precise)
