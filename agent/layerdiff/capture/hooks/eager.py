"""One wrapper around every module's call.

It runs outside the module's own hooks, so what a hook changes belongs to that module. Unlike a
global hook it sees keyword arguments, and leaves torch's path for hookless modules in use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from layerdiff.capture.hooks import observers, passes
from layerdiff.capture.hooks.compiled.graph_safe import skip_frames_of
from layerdiff.capture.model import models
from layerdiff.capture.state.threads import thread

_original: Callable[..., Any] = torch.nn.Module._call_impl
_inner = _original  # the same, or `observers.run` around it while there are any
_installed = False
_frames = torch._C._dynamo.eval_frame
_dynamo_callback = getattr(_frames, "get_eval_frame_callback", lambda: None)


def install() -> None:
    global _original, _installed
    if not _installed:
        _original, _installed = Module._call_impl, True
        Module._call_impl = _call_impl  # type: ignore[method-assign,assignment]
        skip_frames_of(_call_impl)
        skip_frames_of(_between_graphs)
    _follow_observers()


def uninstall() -> None:
    """If another tool has wrapped the wrapper since, it stays, and passes calls through."""
    global _installed
    if Module._call_impl is _call_impl:
        Module._call_impl, _installed = _original, False  # type: ignore[method-assign]


def uninstall_if_idle() -> None:
    if not (models.any_followed() or models.callbacks or observers.exist()):
        uninstall()
    _follow_observers()


def _follow_observers() -> None:
    global _inner
    _inner = partial(observers.run, _original) if observers.exist() else _original


def _call_impl(self: Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():  # `compiled.tracing` puts the recording into the graph
        return _original(self, *args, **kwargs)
    if _dynamo_callback() is not None:
        return _between_graphs(self, args, kwargs)
    tape = thread.tape
    if tape is False:
        return _inner(self, *args, **kwargs)
    if tape is None:
        return passes.run_pass(self, partial(_inner, self), args, kwargs)
    info = tape.infos.get(id(self)) or passes.info_of(tape, self)
    if not info.recorded:
        return _inner(self, *args, **kwargs)
    # This repeats `Tape.around`, since one more frame for each call would slow a decode step.
    running = False
    try:
        tape.enter(info, args, kwargs)
        running = True
        output = _inner(self, *args, **kwargs)
        running = False
        tape.exit(output)
    except BaseException:
        tape.unwind(running)
        raise
    return output


def _between_graphs(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record a call while dynamo compiles each frame that starts, and hide ours from it."""
    callback = _frames.set_eval_frame(None)
    try:
        call, tape = partial(_with_dynamo, callback, module), thread.tape
        if not tape or not (info := passes.info_of(tape, module)).recorded:
            return passes.run_pass(module, call, args, kwargs)
        return tape.around(info, call, args, kwargs)
    finally:
        _frames.set_eval_frame(callback)


def _with_dynamo(callback: Any, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    _frames.set_eval_frame(callback)
    try:
        return _original(module, *args, **kwargs)
    finally:
        _frames.set_eval_frame(None)
