"""One replay: choose rows and set the probes before it, and summarize the stage after it."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerdiff.capture.hooks import nan_watch, passes
from layerdiff.capture.hooks.graphs.capturing import WITHOUT_GRAPHS
from layerdiff.capture.hooks.passes import OpenPass
from layerdiff.capture.hooks.recording import Recording, choose_rows
from layerdiff.capture.model.models import is_followed
from layerdiff.capture.state import control
from layerdiff.capture.state.threads import thread
from layerdiff.capture.stream import writer
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.capture.trace.graph_tape import Part, ProbedGraph
from layerdiff.capture.trace.row_choice import RowChoice
from layerdiff.capture.trace.staging import Replay, StagingPlan
from layerdiff.capture.trace.tape import Chunk
from layerdiff.kernels.graphs.stage import Stage, StagedSummaries
from layerdiff_core.interrupts import ignoring

_CACHED_PLANS = 8
_users: dict[Stage, int] = {}  # the thread whose rows are on each; `setdefault` needs no lock


@dataclass(slots=True)
class Running:
    """One part of the graph, in this replay."""

    part: Part
    opened: OpenPass | None  # its pass, if a replay began that
    recording: Recording | None
    replay: Replay | None = None
    staged: StagedSummaries | None = None


class _Open(threading.local):
    """A pass that one graph began, and that a later one ends."""

    opened: OpenPass | None = None


_open = _Open()


def before(graph: ProbedGraph, handle: Any) -> list[Running]:
    running = [_start(part) for part in graph.parts]
    recorded = [each for each in running if each.recording is not None]
    stage = graph.stage
    if recorded and stage.failure:
        report_unseen(f"Layers in CUDA graphs are not recorded: {stage.failure}.", WITHOUT_GRAPHS)
        recorded = []
    elif recorded and _users.setdefault(stage, threading.get_ident()) != threading.get_ident():
        writer.count_loss("two threads replayed CUDA graphs at once", passes=len(recorded))
        recorded = []
    planned, stagings, picks = [], [], []
    for each in recorded:
        if rows := _plan(graph, each, len(recorded)):
            assert each.replay is not None
            planned.append(each)
            stagings.append(each.replay.staging)
            picks.append(np.concatenate(rows))
    if stagings:
        for each, staged in zip(planned, stage.load(stagings, picks), strict=True):
            each.staged = staged
    else:  # probes that cannot be switched off would overwrite rows that wait
        _summarize(stage)
    switch(graph, handle, bool(stagings))
    return running


def after(graph: ProbedGraph, running: list[Running]) -> None:
    for each in running:
        if each.replay is not None and each.staged is not None and each.recording is not None:
            _record(graph.stage, each.replay, each.staged, each.recording)
    for each in running:
        if each.opened is None:
            continue
        if not each.part.ends_pass:
            _open.opened = each.opened
            thread.tape = each.recording.tape if each.recording else False
            continue
        _open.opened, origin = None, passes.latest.origin
        if each.part.peaks and each.opened.feed and origin and origin.feed is each.opened.feed:
            is_output = not origin.feed.logits_follow and control.records(origin.step)
            passes.end(each.opened, None)
            if is_output and nan_watch.leaves_rows_unread(origin):
                nan_watch.watch(origin, *each.part.peaks)
        else:
            passes.end(each.opened, None)


def _summarize(stage: Stage) -> None:
    """Start the summaries of this thread's rows, and let other threads use the stage."""
    if _users.get(stage) == threading.get_ident():
        try:
            stage.summarize()
        finally:
            release(stage)


def release(stage: Stage) -> None:
    if _users.get(stage) == threading.get_ident():
        del _users[stage]


def abandon() -> None:
    """Drop a pass whose remaining graphs were never replayed."""
    opened, _open.opened = _open.opened, None
    if opened is not None:
        if opened.recording is not None:
            opened.recording.tape.interrupt()
        passes.end(opened, None)


def switch(graph: ProbedGraph, handle: Any, on: bool) -> None:
    """Turn the probes on or off. Where that cannot be done they run, and their copies go unread."""
    if graph.can_switch:
        with ignoring(RuntimeError):  # a graph that the host keeps may not be instantiated yet
            executable = graph.probes.executable(handle)
            if (executable, on) != (graph.switched or (executable, True)):
                graph.switched = (0, on)  # if this is interrupted, it is done again
                graph.probes.switch(executable, graph.nodes, on)
            graph.switched = executable, on
            return
        if on and graph.switched is not None:
            raise RuntimeError("a graph's probes could not be turned on")


def _start(part: Part) -> Running:
    if part.call is not None:
        abandon()
    if part.call is not None and thread.tape is None:
        followed = part.model.is_alive and not part.model.muted and is_followed(part.model.root)
        thread.run = part.model.run
        opened = passes.open_pass(part.model, part.call.feed() if followed else None, None)
        passes.latest.model = part.model
        return Running(part, opened, opened.recording)
    recording = passes.latest.recording
    if recording is None or thread.tape is not recording.tape:
        recording = None
        if thread.tape is None and part.log and part.model.adapter.replays_are_work:
            report_unseen(
                "Layers that a CUDA graph runs outside any call of their model are not recorded.",
                "Capture the whole call of the model.",
            )
    elif recording.tape.model is not part.model:
        recording = None
        report_unseen("A CUDA graph's layers were captured before their model ran.", WITHOUT_GRAPHS)
    return Running(part, _open.opened if part.ends_pass else None, recording)


def _plan(graph: ProbedGraph, running: Running, parts: int) -> list[Any]:
    """Set `running.replay` and return the numbers of its rows, or [] if no row fits."""
    part, recording, rules = running.part, running.recording, control.current()
    assert recording is not None and recording.pending.feed is not None
    feed = recording.pending.feed
    key = (feed.grid._replace(key_length=0, last_logits=()), rules)
    if key not in part.plans:
        if len(part.plans) >= _CACHED_PLANS:
            part.plans.clear()
        part.plans[key] = StagingPlan(graph, part.log, recording.tape.views, rules)
        _report_limits(graph, part.plans[key], rules)
    plan: StagingPlan = part.plans[key]
    if (capacity := plan.capacity(parts)) < 1:
        report_unseen(
            "One token's rows in a CUDA graph do not fit the stage.",
            "Record fewer modules with LAYERDIFF_INCLUDE.",
        )
        return []
    choice = _choice(part, recording)
    if plan.views:
        choice.lower(capacity)
    narrowed = tuple(choice.narrow(view, capacity) for view in plan.views)
    running.replay = plan.replay(narrowed)
    recording.pending.replayed = True
    return [np.zeros(0, np.int64), *map(choice.rows_of, running.replay.subsets)]


def _choice(part: Part, recording: Recording) -> RowChoice:
    pending, origin = recording.pending, passes.latest.origin
    if pending.choice is None:
        assert pending.feed is not None
        pending.choice = choose_rows(part.model, pending.feed, always=True)
        if origin is not None and origin.feed is pending.feed:
            passes.latest.origin = origin._replace(choice=pending.choice)
    assert pending.choice is not None
    return pending.choice


def _report_limits(graph: ProbedGraph, plan: StagingPlan, rules: control.Choice) -> None:
    if plan.unreadable:
        report_unseen(
            "Some tensors in a CUDA graph have strides that no probe can follow.", WITHOUT_GRAPHS
        )
    if not rules.same_modules(graph.rules) and (graph.rules.include or graph.rules.exclude):
        report_unseen(
            "CUDA graphs have probes only for the modules that were chosen at their capture.",
            "To choose any later, start without LAYERDIFF_INCLUDE and LAYERDIFF_EXCLUDE.",
        )


def _record(stage: Stage, replay: Replay, staged: StagedSummaries, recording: Recording) -> None:
    tape = recording.tape
    for place, start, view, reason, scales in replay.kept:
        rows = stage.rows_at(staged, start, (view.split.rows, view.width), view.dtype, scales)
        tape.keeper.keep(tape.length + place, rows, view, reason)
    tape.splice(Chunk(replay.log, staged), partial(_summarize, stage))
