"""This process's stream of a run: turns what was handed over into passes, and writes them out."""

import os
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlencode

from layerdiff.capture.state import launch
from layerdiff.capture.state.git import with_git_state
from layerdiff.capture.stream import console
from layerdiff.capture.stream.texts import Texts
from layerdiff.capture.trace.allowance import NO_ROOM, Allowance, warn_of_budget
from layerdiff.transport import Outbox
from layerdiff_core.config.settings import EMPTY_KEY, QUIET, RECORDED_VARIABLE, Settings
from layerdiff_core.events import Event, Goodbye, Loss, ModelDescription
from layerdiff_core.format.frame import StreamInfo
from layerdiff_core.models.api import Control
from layerdiff_core.notices import notify, warn_once
from layerdiff_core.records import Pass
from layerdiff_core.rows import ROW

if TYPE_CHECKING:
    from layerdiff_core.format.frame import RunInfo

_RESULTS = ("check", "metric", "gradient")  # these make a run exist, as a pass or a dump does
_WRITE_BYTES = 8 << 20

_begun: set[str] = set()  # run ids, kept so that a forked child does not announce one again


class Pending(Protocol):
    """A pass that the background thread finishes."""

    stray: bool  # it holds calls outside any model's pass

    def join(self, other: object) -> bool: ...

    def finish(self, allowance: Allowance) -> tuple[list[Pass], int]:
        """Its passes, and how many tensors there was no room to keep whole."""


class Stream:
    """One thread at a time may use it."""

    def __init__(self, settings: Settings, on_control: Callable[[Control], None]) -> None:
        self._settings, self._on_control = settings, on_control
        self.allowance = Allowance(settings.size("FULL_BYTES"))
        self.outbox: Outbox | None = None
        self.has_work = False  # a model was called, or a value dumped
        self._info = launch.run_info(settings)
        self._console = settings.flag("CONSOLE")
        self._passes: list[Pass] = []
        self._size = 0
        self._events: list[Event] = []
        self._texts: dict[str, Texts] = {}
        self._strays: Pending | None = None
        self.rank, self.world_size = launch.rank_and_world_size()
        is_quiet = settings.flag(QUIET)
        self._announces = self.rank == 0 and self._info.id not in _begun and not is_quiet
        _begun.add(self._info.id)

    def add_event(self, event: Event) -> None:
        if isinstance(event, ModelDescription) and not event.changed:
            self._texts[event.root] = Texts(event.source)
        self._events.append(event)

    def add_pass(self, pending: Pending) -> None:
        """The pass is complete. Stray calls of one step are joined into one."""
        if self._strays is not None and self._strays.join(pending):
            return
        self._finish_strays()
        if pending.stray:
            self._strays = pending
        else:
            self._finish(pending)

    def write(self) -> None:
        self._finish_strays()
        self._write()

    def close(self) -> None:
        if self.outbox is not None:
            self.outbox.write([], [Goodbye()])
            self.outbox.close()

    def _finish_strays(self) -> None:
        strays, self._strays = self._strays, None
        if strays is not None:
            self._finish(strays)

    def _finish(self, pending: Pending) -> None:
        passes, refused = pending.finish(self.allowance)
        if refused:
            warn_of_budget()
            self.add_event(Loss(reason=NO_ROOM, whole_tensors=refused))
        for item in passes:
            self.add_finished(item)

    def add_finished(self, item: Pass | None) -> None:
        if item is None:
            return
        if self._console:
            console.show(item)
        if item.root in self._texts and (texts := self._texts[item.root].new_in(item.tokens["id"])):
            self._events.append(texts)
        if len(item.rows) or self.outbox is not None or "raised" in item.context:
            self._passes.append(item)
        self._size += len(item.rows) * ROW.itemsize + len(item.whole)
        if self._size > _WRITE_BYTES:
            self._write()

    def _write(self) -> None:
        if self.outbox is None:
            has_results = any(event.kind in _RESULTS for event in self._events)
            if not (self._passes or self.has_work or has_results):
                return
            if self._settings.is_blank("PRIVACY_KEY"):
                warn_once("empty key", EMPTY_KEY)
                self._passes, self._events, self._size = [], [], 0
                return
            stream = StreamInfo(
                id=uuid.uuid4().hex,
                rank=self.rank,
                world_size=self.world_size,
                host=ascii(socket.gethostname())[1:-1][:255],
                pid=os.getpid(),
            )
            self.outbox = Outbox(
                with_git_state(self._info), stream, self._on_control, self._settings
            )
            if marker := os.environ.get(RECORDED_VARIABLE):
                with suppress(OSError):
                    Path(marker).touch()
            if self._announces:
                notify(_announcement(self._info, self.outbox.server, self._settings.store_dir()))
        passes, events = self._passes, self._events
        self._passes, self._events, self._size = [], [], 0
        self.outbox.write(passes, events)


def _announcement(run: "RunInfo", server: str | None, store: Path) -> str:
    start = f'Recording run "{run.name}" of project "{run.project}"'
    if server is None:
        return f"{start} in {store}. See it with `layerdiff runs` or `layerdiff serve`."
    return f"{start}. See it at {server.rstrip('/')}/?{urlencode({'project': run.project})}"
