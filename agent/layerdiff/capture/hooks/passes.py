"""The beginning and end of a top-level call. Nothing here lets an error reach the host."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from layerdiff.capture.hooks import nan_watch
from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.hooks.recording import Origin, Recording, choose_rows
from layerdiff.capture.model import models
from layerdiff.capture.model.adapter import Continuation, Feed, TopCall, adapters
from layerdiff.capture.model.models import Model, is_followed
from layerdiff.capture.model.module_info import UNRECORDED, ModuleInfo
from layerdiff.capture.state import control
from layerdiff.capture.state.run_state import default_run
from layerdiff.capture.state.threads import thread
from layerdiff.capture.stream import writer
from layerdiff.capture.stream.unseen import report_scripted, report_unseen
from layerdiff.capture.trace.graph_tape import GraphTape
from layerdiff.capture.trace.tape import Tape, main_tensor
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once


@dataclass(slots=True)
class OpenPass:
    """A running pass. With no feed it is ignored. With no recording, its tokens are followed."""

    feed: Feed | None = None
    recording: Recording | None = None
    watched: tuple[Origin, ModuleInfo] | None = None  # its output is checked for NaN
    captured: tuple[GraphTape, ModuleInfo] | None = None


class _Latest(threading.local):
    origin: Origin | None = None  # of the running pass, or of the last one
    model: Model | None = None  # of the running pass, even if that is an engine's warm-up
    recording: Recording | None = None  # of the running pass


latest = _Latest()


def run_pass(
    module: Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `function` as a pass of the module's model, or plainly if a pass is running."""
    if thread.tape is not None:
        return function(*args, **kwargs)
    running = None
    # Use one flat `try`. In some Pythons an interrupt on an inner `try` line escapes the outer.
    try:
        running = begin(module, args, kwargs)
        output = function(*args, **kwargs)
        opened, running = running, None
        if opened is not None:
            end(opened, output)
    except BaseException as error:
        try:
            if running is not None:
                end(running, None, error)
        finally:
            # Reset the thread, since the exception may have interrupted `begin` or `end`.
            thread.tape, thread.busy, thread.run = None, False, None
        raise
    return output


def begin(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenPass | None:
    """Begin a pass and its top call. None: this module is not followed, but its parts may be."""
    if not (models.callbacks or is_followed(module)):
        return None
    thread.tape, thread.busy = False, True
    try:
        opened = _begin(module, args, kwargs)
    except Exception as error:
        pass_on_interrupt(error)
        warn_once("begin", f"A pass of {type(module).__name__} is not recorded: {error!r}.")
        writer.count_loss("an error in the agent", passes=1)
        opened, thread.tape = OpenPass(), False
    thread.busy = False
    if opened is None:
        thread.tape = thread.run = None
    return opened


def end(opened: OpenPass, output: Any, error: BaseException | None = None) -> None:
    try:
        if opened.recording is not None:
            _end_calls(opened.recording.tape, output)
        if opened.captured is not None:
            tape, info = opened.captured
            _end_calls(tape, output)
            tape.end_pass(info, main_tensor(output))
        thread.tape, thread.busy, latest.recording = False, True, None
        if error is not None and (opened.recording or opened.feed):
            writer.current().count_loss(type(error).__name__, raised=1)  # it may have kept no row
        if opened.feed is not None:
            opened.feed.finish(output)
        if opened.watched is not None and (main := main_tensor(output)) is not None:
            nan_watch.watch(*opened.watched, nan_watch.peaks_of(main))
        if opened.recording is not None and error is None:
            opened.recording.note_output(output)
        if opened.feed is not None:
            opened.feed.ids = None
        if opened.recording is not None:
            opened.recording.close(error)
        elif opened.feed is not None:
            writer.current().follow(opened.feed)
    except Exception as failure:
        pass_on_interrupt(failure)
        warn_once("end", f"A pass is not recorded: {failure!r}.")
        writer.count_loss("an error in the agent", passes=1)
    thread.tape, thread.busy, thread.run = None, False, None


def info_of(tape: Tape, module: Module) -> ModuleInfo:
    """Look up a module that the tape does not know yet."""
    try:
        return UNRECORDED if tape.model is None else tape.model.info(module)
    except Exception as error:
        pass_on_interrupt(error)
        warn_once("survey", f"{type(module).__name__} is not recorded: {error!r}.")
        return UNRECORDED


def record_probe(module: Module, args: Any, kwargs: Any, output: Any) -> None:
    """Record a call inside compiled code, after it has returned."""
    tape = thread.tape
    if tape and tape.model is not None and (info := tape.model.probe_info(module)).recorded:
        tape.in_compiled_code = True
        tape.around(info, lambda *_, **__: output, args, kwargs)


def model_of(module: Module, root: Module | None = None) -> Model | None:
    if (model := models.known_owner(module)) is not None:
        return model
    adapter = next(each for each in adapters if each.claims(module))
    root = adapter.root_of(module) if root is None else root
    if root is None:
        return None
    model = models.known_owner(root)
    return model if model is not None and model.root is root else Model(root, adapter)


def open_pass(model: Model, fed: Feed | Continuation | None, info: ModuleInfo | None) -> OpenPass:
    """Begin a pass of an eager call or a graph replay. `info` is that of its top call."""
    origin = latest.origin
    run = thread.run = model.run
    if isinstance(fed, Feed):
        fed.resolve_if_free()
        origin = latest.origin = Origin(model, fed, run.clock.begin_pass(), run.salt)
    elif fed is None:
        latest.origin = None
    if fed is None or origin is None or origin.model is not model:
        return OpenPass()
    opened = OpenPass(fed if isinstance(fed, Feed) else None)
    if not control.records(origin.step):
        writer.note_work()
        return opened
    if isinstance(fed, Feed) and not fed.is_idle and (choice := choose_rows(model, fed)):
        origin = latest.origin = origin._replace(choice=choice)
    is_output = isinstance(fed, Continuation) or not fed.logits_follow
    if info is not None and is_output and nan_watch.leaves_rows_unread(origin):
        opened.watched = origin, info
    stream = writer.current(run)
    if stream.describe(model):
        stream.note_work()
        report_scripted(model.root)
    if isinstance(fed, Feed) and not fed.is_idle and fed.grid.length != 1 and info is not None:
        stream.note_changed_weights(model, origin.step)
    if not origin.feed.is_idle and (origin.choice is None or origin.choice.count):
        continuation = fed if isinstance(fed, Continuation) else None
        opened.recording = latest.recording = Recording(origin, continuation)
    return opened


def _end_calls(tape: Tape, output: Any) -> None:
    while tape.stack and not tape.interrupted:
        tape.exit(output if len(tape.stack) == 1 else None)


def _begin(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenPass | None:
    latest.model = None
    # Skip calls during a backward pass, where checkpointing runs modules again.
    if not guard.can_record(thread.capture is not None) or torch._C._current_graph_task_id() != -1:
        return OpenPass()
    model = model_of(module)
    if model is None or model.muted:
        return OpenPass()
    model.announce()
    run = thread.run = model.run
    if not is_followed(module):  # only a check is watching it
        if models.attachments.by_id or default_run().attached:
            return None
        default_run().clock.begin_pass()
        return OpenPass()
    if model.choice is not control.current(run):
        model.survey()
    latest.model, info = model, model.info(module)
    call = TopCall(model, module, args, kwargs)
    tape: Tape | None = thread.capture
    if isinstance(tape, GraphTape):
        tape.begin_part(model, model.adapter.capture(call, tape.keep))
        opened = OpenPass(captured=(tape, info))
    else:
        opened = open_pass(model, _feed(call), info)
        tape = opened.recording.tape if opened.recording else None
    if tape is not None:
        thread.tape = tape
        if info.recorded:
            tape.enter(info, args, kwargs)
    return opened


def _feed(call: TopCall) -> Feed | Continuation | None:
    model, default = call.model, adapters[-1]
    if model.adapter is not default:
        try:
            return model.adapter.feed(call)
        except Exception as error:
            pass_on_interrupt(error)
            name = model.adapter.name
            report_unseen(
                f"This version of {name} is not understood ({error!r}), so its model is read as "
                "a plain one, and fewer tokens may match.",
                "Upgrade layerdiff.",
            )
            model.adapter = default
    return default.feed(call)
