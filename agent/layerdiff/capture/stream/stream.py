"""This process's stream of a run: turns what was handed over into passes, and writes them out."""

import os
import socket
import uuid
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from layerdiff.capture.assemble.assembly import Assembly, PendingPass
from layerdiff.capture.model import parallel
from layerdiff.capture.state import control, launch
from layerdiff.capture.state.git import with_git_state
from layerdiff.capture.stream import console
from layerdiff.capture.stream.texts import Texts
from layerdiff.capture.trace import whole
from layerdiff.capture.trace.tape import Chunk
from layerdiff.transport import Outbox
from layerdiff_core import settings
from layerdiff_core.events import Event, Goodbye, Loss, ModelDescription
from layerdiff_core.frame import StreamInfo
from layerdiff_core.notices import notify
from layerdiff_core.records import Pass
from layerdiff_core.rows import ROW

if TYPE_CHECKING:
    from layerdiff_core.frame import RunInfo

_RESULTS = ("check", "metric", "gradient")  # with rows, the things that make a run exist
_WRITE_BYTES = 8 << 20
_JOINED_ENTRIES = 20_000  # of the logs of stray calls that share a pass
_JOINED_ROWS = 200_000

_begun: set[str] = set()  # runs; a forked child leaves it to its parent to name one


class Stream:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self.allowance = whole.Allowance(settings.size("FULL_BYTES"))
        self.outbox: Outbox | None = None
        self._info = launch.run_info()
        self._console = settings.flag("CONSOLE")
        self._passes: list[Pass] = []
        self._size = 0
        self._events: list[Event] = []
        self._texts: dict[str, Texts] = {}
        self._strays: PendingPass | None = None
        self._stray_entries = self._stray_rows = 0
        self.rank, self.world_size = parallel.rank_and_world_size()
        is_quiet = f"{settings.INTERNAL_PREFIX}QUIET" in os.environ
        self._announces = self.rank == 0 and self._info.id not in _begun and not is_quiet
        _begun.add(self._info.id)

    def add_event(self, event: Event) -> None:
        if isinstance(event, ModelDescription) and not event.changed:
            self._texts[event.root] = Texts(event.source)
        self._events.append(event)

    def add_chunks(self, pending: PendingPass, chunks: list[Chunk]) -> None:
        pending.assembly = pending.assembly or Assembly(pending)
        pending.assembly.absorb(chunks, pending.choice)

    def add_pass(self, pending: PendingPass) -> None:
        """The pass is complete. Stray calls of one step are joined into one."""
        is_full = self._stray_entries > _JOINED_ENTRIES or self._stray_rows > _JOINED_ROWS
        if self._strays is not None and (is_full or not self._strays.can_join(pending)):
            self._finish_strays()
        if not pending.stray:
            self._finish(pending)
            return
        entries = sum(len(chunk.log) for chunk in pending.chunks)
        self._stray_rows += sum(chunk.summaries.rows for chunk in pending.chunks)
        if self._strays is None:
            self._strays = pending
        else:
            self._strays.chunks += pending.chunks
            self._strays.copies |= {at + self._stray_entries: c for at, c in pending.copies.items()}
        self._stray_entries += entries

    def write(self) -> None:
        self._finish_strays()
        self._write()

    def close(self) -> None:
        if self.outbox is not None:
            self.outbox.write([], [Goodbye()])
            self.outbox.close()

    def _finish_strays(self) -> None:
        strays, self._strays = self._strays, None
        self._stray_entries = self._stray_rows = 0
        if strays is not None and strays.chunks:
            self.add_chunks(strays, strays.chunks)
            self._finish(strays)

    def _finish(self, pending: PendingPass) -> None:
        assembly, pending.assembly = pending.assembly, None
        if assembly is None:  # the rules or the filter left nothing
            return
        item, refused = assembly.finish(pending, self.allowance)
        if refused:
            whole.warn_of_budget()
            self.add_event(Loss(reason=whole.NO_ROOM, whole_tensors=refused))
        self.add_finished(item)

    def add_finished(self, item: Pass | None) -> None:
        if item is None:
            return
        if self._console:
            console.show(item)
        if item.root in self._texts and (texts := self._texts[item.root].new_in(item.tokens["id"])):
            self._events.append(texts)
        if len(item.rows) or self.outbox is not None:
            self._passes.append(item)
        self._size += len(item.rows) * ROW.itemsize + len(item.whole)
        if self._size > _WRITE_BYTES:
            self._write()

    def _write(self) -> None:
        if self.outbox is None:
            if not self._passes and not any(event.kind in _RESULTS for event in self._events):
                return
            stream = StreamInfo(
                id=uuid.uuid4().hex,
                rank=self.rank,
                world_size=self.world_size,
                host=ascii(socket.gethostname())[1:-1][:255],
                pid=os.getpid(),
            )
            self.outbox = Outbox(with_git_state(self._info), stream, control.apply_remote)
            if self._announces:
                notify(_announcement(self._info, self.outbox.server))
        passes, events, self._passes, self._events, self._size = (
            self._passes,
            self._events,
            [],
            [],
            0,
        )
        self.outbox.write(passes, events)


def _announcement(run: "RunInfo", server: str | None) -> str:
    start = f'Recording run "{run.name}" of project "{run.project}"'
    if server is None:
        return (
            f"{start} in {settings.store_dir()}. See it with `layerdiff runs` or `layerdiff serve`."
        )
    return f"{start}. See it at {server.rstrip('/')}/?{urlencode({'project': run.project})}"
