"""Moving the frames that agents spooled in the store's folder into the store."""

import threading
from pathlib import Path

from layerdiff_core import limits, spool
from layerdiff_core.errors import FrameError
from layerdiff_server.errors import ConflictError
from layerdiff_server.jobs.loop import log
from layerdiff_server.metrics import Metrics
from layerdiff_server.store.ingest import checked_frame, store_frame
from layerdiff_server.store.store import Store


class Intake:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._lock = threading.Lock()

    def take_in(self) -> None:
        """On return, every frame that was spooled before the call is stored or set aside."""
        if next(spool.spooled_frames(self._store.directory), None) is None:
            return
        with self._lock:
            for path in spool.spooled_frames(self._store.directory):
                self._take(path)
            spool.tidy(self._store.directory)

    def _take(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                data = file.read(min(path.stat().st_size, limits.FRAME_BYTES + 1))
            frame = checked_frame(data)
            is_new = store_frame(self._store, frame, data, spooled=True)
        except FileNotFoundError:
            return  # its agent, or another process on this store, got there first
        except (FrameError, ConflictError, OSError) as error:
            log.warning("Setting %s aside. %s", path, error)
            spool.set_aside(path, str(error))
            return
        self._metrics.count_frame(frame, len(data), is_new)
        spool.remove(path)
