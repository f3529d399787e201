"""Moving the frames that agents spooled in the store's folder into the store."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from layerdiff_core.errors import FrameError, NewerFormatError
from layerdiff_core.format import limits, spool
from layerdiff_core.format.codec import encode_frame
from layerdiff_core.format.stand_in import stand_in
from layerdiff_server.errors import ConflictError
from layerdiff_server.jobs.loop import log
from layerdiff_server.metrics import Metrics
from layerdiff_server.store.runs.ingest import checked_frame, store_frame
from layerdiff_server.store.runs.runs import run_by_id
from layerdiff_server.store.store import Store


class Intake:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._lock = threading.Lock()
        self._waiting: set[Path] = set()  # sound, but not readable here and now

    def take_in(self) -> None:
        """On return, every frame that was spooled before the call is stored, if it can be."""
        if next(spool.spooled_frames(self._store.directory), None) is None:
            return
        with self._lock:
            refused = {}
            for path in spool.spooled_frames(self._store.directory):
                if reason := self._take(path):
                    refused[path] = reason
            for path, reason in refused.items():  # last, when a sound frame has named the run
                log.warning("Setting %s aside. %s", path, reason)
                self._count_as_lost(path)
                spool.set_aside(path, reason)
            spool.tidy(self._store.directory)

    def _take(self, path: Path) -> str | None:
        """Why the frame can never be stored, if so."""
        try:
            with path.open("rb") as file:
                status = path.stat()
                data = file.read(min(status.st_size, limits.FRAME_BYTES + 1))
            frame = checked_frame(data)
            is_new = store_frame(self._store, frame, data, spooled_at=status.st_mtime)
        except FileNotFoundError:
            return None  # its agent, or another process on this store, got there first
        except (NewerFormatError, OSError) as error:
            if path not in self._waiting:
                log.warning("%s stays in the spool. %s", path, error)
            self._waiting.add(path)
            return None
        except (FrameError, ConflictError) as error:
            return str(error)
        self._metrics.count_frame(frame, len(data), is_new)
        spool.remove(path)
        return None

    def _count_as_lost(self, path: Path) -> None:
        if run := run_by_id(self._store, path.parent.name):
            with suppress(ConflictError, ValueError):  # it is there, or its name is no frame's
                frame = stand_in(path, run.info)
                store_frame(self._store, frame, encode_frame(frame), spooled_at=time.time())
