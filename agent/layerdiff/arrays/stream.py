"""This process's stream of passes that were built from arrays."""

import atexit
import os
import platform
import uuid
from collections.abc import Sequence

from layerdiff.capture.state import launch
from layerdiff.capture.state.git import with_git_state
from layerdiff.transport import Outbox
from layerdiff_core import __version__, settings
from layerdiff_core.events import Environment, Event, Goodbye
from layerdiff_core.frame import StreamInfo
from layerdiff_core.notices import notify
from layerdiff_core.records import Pass


class ArrayStream:
    def __init__(self) -> None:
        self._outbox: Outbox | None = None
        self._identity: object = None
        atexit.register(self.close)

    def write(
        self, item: Pass, description: Sequence[Event] = (), events: Sequence[Event] = ()
    ) -> None:
        """`description` is sent once in each run. New variables, or a fork, begin a new stream."""
        run = launch.run_info()
        if self._outbox is None or self._identity != (run.id, settings.store_dir(), os.getpid()):
            self.close()
            self._identity = run.id, settings.store_dir(), os.getpid()
            stream = StreamInfo(id=uuid.uuid4().hex, rank=0, world_size=1, pid=os.getpid())
            self._outbox = Outbox(with_git_state(run), stream)
            versions = {"layerdiff": __version__, "python": platform.python_version()}
            events = [Environment(values=dict(versions)), *description, *events]
            notify(f'Recording run "{run.name}" of project "{run.project}".')
        self._outbox.write([item], events)

    def flush(self, timeout: float) -> None:
        if self._outbox is not None:
            self._outbox.flush(timeout)

    def close(self) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox is not None:
            outbox.write([], [Goodbye()])
            outbox.close()
