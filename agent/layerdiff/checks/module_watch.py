"""The hooks that turn modules' calls into `ModuleCall`s for a check."""

import contextlib
import enum
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from layerdiff.checks.check import Check, is_off_limits
from layerdiff.checks.module_call import ModuleCall
from layerdiff.checks.outcome import Unchecked
from layerdiff.checks.stand_in import refusal
from layerdiff.transient_hook import TransientHook
from layerdiff_core.rules import Rules


class Role(enum.IntEnum):
    FOLLOWED = 0  # only so that its parent can be judged alone
    INNER = 1  # inside a chosen module: checked too, and reported only if it fails
    CHOSEN = 2


def roles(
    model: Module, rules: Rules, is_unit: Callable[[str, Module], bool] = lambda *_: False
) -> dict[str, Role]:
    """By path. Nothing inside a unit is looked at, unless it is chosen itself."""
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


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[tuple[Module, ModuleCall | None]] = []


class ModuleWatch:
    def __init__(self, check: Check, model: Module, roles: dict[str, Role]) -> None:
        self._check, self._model, self._roles = check, model, roles
        self._stack = _Stack()

    def install(self, undo: contextlib.ExitStack) -> None:
        for path, role in self._roles.items():
            module = self._model.get_submodule(path)
            if not isinstance(module, torch.jit.ScriptModule):
                self._hook(module, path, role, undo)
            elif role == Role.CHOSEN:
                self._check._skip(path, "", "it is compiled by TorchScript")
        self._check._count_passes(self._model, undo)

    def _hook(self, module: Module, path: str, role: Role, undo: contextlib.ExitStack) -> None:
        # A shallow copy, such as a DataParallel replica, shares these hooks.
        def before(called: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not is_off_limits() and called is module and self._check._is_due():
                if last.id not in module._forward_hooks:
                    self._check._skip(path, "", "its forward hooks were removed")
                    return
                # Others' hooks are part of what the module does, so ours enclose them.
                if next(reversed(module._forward_hooks)) != last.id:
                    module._forward_hooks.move_to_end(last.id)  # type: ignore[attr-defined]
                self._enter(module, path, role, args, kwargs)

        def after(called: Module, args: Any, kwargs: Any, output: Any) -> Any:
            return None if is_off_limits() else self._leave(called, role, output)

        first = module.register_forward_pre_hook(
            TransientHook(before), prepend=True, with_kwargs=True
        )
        last = module.register_forward_hook(
            TransientHook(after), with_kwargs=True, always_call=True
        )
        undo.enter_context(first)
        undo.enter_context(last)

    def _enter(
        self, module: Module, path: str, role: Role, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        frames = self._stack.frames
        if frames and frames[0][0] is module:  # KeyboardInterrupt runs no hooks
            frames.clear()
        call = None
        with self._check._working(path):
            whole = role != Role.FOLLOWED and not refusal(module)
            call = ModuleCall(module, path, args, kwargs, whole)
        frames.append((module, call))

    def _leave(self, module: Module, role: Role, output: Any) -> Any:
        frames = self._stack.frames
        if not any(entered is module for entered, _ in frames):
            return None
        entered, call = frames.pop()
        while entered is not module:
            entered, call = frames.pop()
        if call is None or (output is None and sys.exc_info()[1] is not None):  # forward raised
            return None
        parent = frames[-1][1] if frames else None
        replacement = None
        with self._check._working(call.module):
            call.finish(output)
            try:
                if role != Role.FOLLOWED:
                    replacement = self._judge(call, role)
            finally:
                if parent:
                    parent.children.append(call.exchange())
        return replacement

    def _judge(self, call: ModuleCall, role: Role) -> Any:
        if reason := refusal(call.target):
            raise Unchecked(reason)
        precise = self._check._judge(call, quiet=role == Role.INNER)
        return None if precise is None else call.substitute(precise)
