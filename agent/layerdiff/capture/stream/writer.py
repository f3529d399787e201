"""The queue between the model's threads and the background thread. It drops rather than waits.

The model's threads take no lock here, since an exception can interrupt them at any line.
Importing it needs no torch.
"""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Protocol

from layerdiff.capture.state import control
from layerdiff.capture.state.run_state import RunState, current_run
from layerdiff.capture.state.threads import using_tape
from layerdiff.capture.stream import background, environment
from layerdiff.capture.stream.stream import Pending, Stream
from layerdiff.capture.trace.allowance import NO_ROOM, warn_of_budget
from layerdiff_core.config.settings import Settings, warn_unknown
from layerdiff_core.events import Environment, Event, Loss, ModelDescription
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once, warning_of_errors
from layerdiff_core.records import Pass

if TYPE_CHECKING:
    from torch.nn import Module

    from layerdiff.capture.assemble.assembly import PendingPass
    from layerdiff.capture.model.adapter import Feed
    from layerdiff.capture.model.models import Model
    from layerdiff.capture.trace.tape import Chunk
    from layerdiff.capture.trace.whole import Keeper

# Write this often, so that a killed process loses less than a second.
_INTERVAL_SECONDS = 0.4
_WAKE_BYTES = 8 << 20
_JOB_BYTES = 2000  # the objects of a job, beside its rows
_TOKEN_BYTES = 64
_FULL = "the agent's queue was full"
_IDENTITY = ("RUN", "PROJECT", "DIR", "SERVER", "LAUNCH_ID")

_DESCRIBE_ATTEMPTS = 3  # the host's deadline may interrupt every attempt

# By recorder and process id. `setdefault` settles a race without a lock.
_writers: dict[tuple[RunState, int], Writer] = {}


class Built(Pending, Protocol):
    @property
    def nbytes(self) -> int: ...


class Writer:
    def __init__(self, run: RunState) -> None:
        warn_unknown()
        settings = run.settings.frozen()
        self.identity = _identity(settings)
        self._run = run
        self._stream = Stream(settings, partial(control.apply_remote, run=run))
        self.allowance, self.rank = self._stream.allowance, self._stream.rank
        self.knows_generation = False
        self.unseen: set[str] = set()  # the reasons that have been reported
        self._limit = settings.size("QUEUE_BYTES")
        self._jobs: deque[tuple[int, Callable[[], object]]] = deque()
        self._size = 0
        self._losses: Counter[tuple[str, str]] = Counter()
        self._reported_losses: Counter[tuple[str, str]] = Counter()
        self._attempts: Counter[str] = Counter()  # to describe each root
        self._saw_weights = False
        self._working = threading.RLock()  # never taken by a model's thread
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._closed = False
        self._pid = os.getpid()
        background.start(self._work, "layerdiff-writer")
        # Close through a finalizer too, since a child of multiprocessing skips atexit.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)

    def add_event(self, event: Event) -> None:
        self.describe(None)
        if not self._put(_JOB_BYTES, partial(self._stream.add_event, event), reserve=True):
            self.count_loss(_FULL, tensors=1)

    def note_work(self) -> None:
        """Make the run exist, though it may keep no row. Its name must not mean an older run."""
        if not self._stream.has_work:
            self._stream.has_work = True
            self.describe(None)  # the run's first frame holds the environment

    def follow(self, feed: Feed) -> None:
        """Name the tokens of a pass that is not recorded, since later names depend on them."""
        size = _JOB_BYTES + feed.grid.batch * feed.grid.length * _TOKEN_BYTES
        if not feed.is_idle:
            self._put(size, lambda: feed.tokens, reserve=True)

    def add_later(self, make: Callable[[], Pass | None]) -> None:
        """Queue a small pass that the background thread makes, if there turns out to be one."""
        self._put(_JOB_BYTES, lambda: self._stream.add_finished(make()), reserve=True)

    def wake(self) -> None:
        if self._wake.empty():
            self._wake.put(None)

    @property
    def room(self) -> int:
        """The bytes that the queue can still take."""
        return max(self._limit - self._size, 0)

    def add_chunk(self, pending: PendingPass, chunk: Chunk) -> None:
        if pending.stray:
            pending.hold(chunk)
        elif not pending.dropped:
            pending.dropped = not self._put(_size_of(chunk), partial(pending.absorb, [chunk]))

    def add_pass(self, pending: PendingPass, keeper: Keeper, lost: int) -> None:
        if pending.feed is None:
            self.describe(None)
        elif pending.dropped or not pending.stray:
            self.follow(pending.feed)
        size = _JOB_BYTES + sum(map(_size_of, pending.chunks))
        refused = keeper.refused
        if self._size > self._limit:
            refused += len(keeper.copies)
        else:
            pending.copies, size = keeper.copies, size + keeper.size
        job = partial(self._stream.add_pass, pending)
        if pending.dropped or not self._put(size, job, reserve=not pending.stray):
            self._count_dropped(pending)
        if lost:
            self.count_loss("tensors could not be read", tensors=lost)
        if refused:
            warn_of_budget()
            self.count_loss(NO_ROOM, whole_tensors=refused)

    def add_built(self, built: Built) -> None:
        """Queue a pass that was built from arrays."""
        self.describe(None)
        if not self._put(_JOB_BYTES + built.nbytes, partial(self._stream.add_pass, built)):
            self._count_dropped(built)

    def abandon(self, pending: PendingPass) -> None:
        if pending.feed is not None:
            self.follow(pending.feed)
        self.count_loss("the host raised an exception inside the agent", passes=1)

    def describe(self, model: Model | None) -> bool:
        """Report the environment and the model before it runs. False if that was done before."""
        name = "" if model is None else model.name
        if self._attempts[name] >= _DESCRIBE_ATTEMPTS:
            return False
        self._attempts[name] += 1
        root = None if model is None else model.root
        # Only a model's weights show the devices and dtypes in use.
        has_weights = model is not None and model.has_state
        with warning_of_errors("describe", "The model's description is not recorded"):
            if self._attempts[""] < _DESCRIBE_ATTEMPTS or (has_weights and not self._saw_weights):
                self._put(0, partial(self._stream.add_event, _environment(root)))
            if root is not None:
                from layerdiff.capture.stream import describe

                description, waiting = describe.model_description(root, name)
                self._put(0, partial(describe.add_fingerprints, description, waiting))
                self._put(0, partial(self._stream.add_event, description))
        self._attempts[""] = self._attempts[name] = _DESCRIBE_ATTEMPTS
        self._saw_weights |= has_weights
        return True

    def note_generation(self, settings: Mapping[str, object]) -> None:
        """Report the first request's generation settings as those of the run."""
        if not self.knows_generation and self._run.enabled():
            from layerdiff.capture.stream import describe

            self.knows_generation = True
            self._put(0, partial(self._stream.add_event, describe.generation_settings(settings)))

    def note_changed_weights(self, model: Model, step: int) -> None:
        if (look := model.weights.look(model.root)) is not None:
            self._put(
                _JOB_BYTES, partial(self._report_changes, model.name, step, look), reserve=True
            )

    def _report_changes(self, root: str, step: int, look: Callable[[], list[str]]) -> None:
        if changed := look():
            self._stream.add_event(
                ModelDescription(root=root, changed=dict.fromkeys(changed, step))
            )

    def count_loss(self, reason: str, **counts: int) -> None:
        for what, count in counts.items():
            self._losses[reason, what] += count

    def flush(self, timeout: float) -> None:
        def work() -> None:
            self._drain()
            if self._stream.outbox is not None:
                self._stream.outbox.flush(timeout)

        self._off_thread(work)

    def close(self) -> None:
        def work() -> None:
            with self._working:
                self._drain()
                self._guarded(self._stream.close)

        self._closed = True
        self._wake.put(None)
        self._off_thread(work)

    def _off_thread(self, work: Callable[[], None]) -> None:
        # Skip the wait on the draining thread. The host's `__del__` can call this from there.
        if self._pid == os.getpid() and not self._working._is_owned():  # type: ignore[attr-defined]
            background.run_and_wait(work)

    def _put(self, size: int, job: Callable[[], object], reserve: bool = False) -> bool:
        """Queue a job if it fits. With `reserve`, a small job may fill it to twice its limit."""
        if size and self._size and self._size + (not reserve) * size > self._limit * (1 + reserve):
            return False
        self._jobs.append((size, job))
        self._size += size
        if self._size > min(_WAKE_BYTES, self._limit // 4):
            self.wake()
        return True

    def _count_dropped(self, pending: Pending) -> None:
        self.count_loss(_FULL, **{"tensors" if pending.stray else "passes": 1})
        warn_once(
            _FULL,
            "Passes are being dropped: they come faster than they can be written. "
            "Raise LAYERDIFF_QUEUE_BYTES, or record fewer with LAYERDIFF_STEPS.",
        )

    def _work(self) -> None:
        while not self._closed:
            with suppress(Empty):
                self._wake.get(timeout=_INTERVAL_SECONDS)
            if not self._closed and (self._jobs or self._new_losses()):
                self._drain()

    def _new_losses(self) -> Counter[tuple[str, str]]:
        return Counter(dict(self._losses)) - self._reported_losses

    def _drain(self) -> None:
        with self._working, using_tape(False, busy=True, run=self._run):
            for _ in range(len(self._jobs)):
                size, job = self._jobs.popleft()
                self._guarded(job)
                self._size -= size
            # Count the size again from the queue. Updates without a lock can be lost.
            self._size = sum(size for size, _ in self._jobs.copy())
            losses = self._new_losses()
            self._reported_losses += losses
            for (reason, what), count in losses.items():
                self._stream.add_event(Loss.model_validate({"reason": reason, what: count}))
            self._guarded(self._stream.write)

    def _guarded(self, job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:
            pass_on_interrupt(error)
            warn_once("writer", f"A pass could not be written, and is counted as lost: {error!r}.")
            self.count_loss("an error in the agent", passes=1)


def current(run: RunState | None = None) -> Writer:
    key = run or current_run(), os.getpid()
    writer = _writers.get(key)
    if writer is None:
        made = Writer(key[0])
        if (writer := _writers.setdefault(key, made)) is not made:
            made.close()
    return writer


def emit(event: Event) -> None:
    """Queue an event for the run. Unless layerdiff is enabled, do nothing."""
    run = current_run()
    if run.enabled() or run.checking():
        current(run).add_event(event)


def count_loss(reason: str, **counts: int) -> None:
    if writer := existing(current_run()):
        writer.count_loss(reason, **counts)


def note_work() -> None:
    if (run := current_run()).enabled():
        current(run).note_work()


def flush(timeout: float, run: RunState | None = None) -> None:
    if writer := existing(run or current_run()):
        writer.flush(timeout)


def follow_settings(run: RunState) -> None:
    """Read the settings again, and begin another run if those that name one have changed."""
    run.reread()
    if (writer := existing(run)) and writer.identity != _identity(run.settings):
        close(run)


def close(run: RunState | None = None) -> None:
    """End the recorder's stream. Whatever it records next begins another."""
    run = run or current_run()
    if writer := _writers.pop((run, os.getpid()), None):
        writer.close()
        run.begin_run()
        control.apply_remote({}, run)


def _close_all() -> None:
    for run, _ in list(_writers):
        close(run)


def existing(run: RunState) -> Writer | None:
    return _writers.get((run, os.getpid()))


def _environment(root: Module | None) -> Event:
    if sys.modules.get("torch") is None:
        return Environment(values=environment.of_process())
    from layerdiff.capture.stream import describe

    return describe.environment(root)


def _identity(settings: Settings) -> list[str | None]:
    return [settings.given(name) for name in _IDENTITY]


def _size_of(chunk: Chunk) -> int:
    return _JOB_BYTES + chunk.summaries.nbytes + len(chunk.log) * 8


atexit.register(background.wait_for_threads)  # the last to be registered runs first
atexit.register(_close_all)
