"""Writing frames to the spool within its bound, which all processes share."""

import shutil
import time
from pathlib import Path

from layerdiff_core.config.typed_text import format_size
from layerdiff_core.format import spool

_NOTICE_ROOM = 64 << 10  # kept free for the frames that count what did not fit
_DISK_ROOM = 256 << 20  # the host needs the disk too
_RECOUNT_SECONDS = 1.0


class SpoolFullError(OSError):
    pass


class SpoolWriter:
    def __init__(self, store: Path, limit: int) -> None:
        self._store = store
        self._limit = limit
        self._room = 0
        self._disk_room = 0
        self._written = 0  # since the last count
        self._next_count = 0.0

    def write(self, path: Path, data: memoryview, *, notice: bool) -> None:
        """Raises `OSError` if the frame is not on disk."""
        needed = len(data) + (0 if notice else min(_NOTICE_ROOM, self._limit // 8))
        tight = self._written + needed > min(self._room, self._limit // 16)
        if (tight and self._written) or time.monotonic() >= self._next_count:
            self._count()
        if self._written + needed > self._room:
            raise SpoolFullError(
                f"the spool is at its limit of {format_size(self._limit)} (LAYERDIFF_SPOOL_BYTES)"
            )
        if not notice and self._written + len(data) > self._disk_room:
            raise SpoolFullError("the spool's disk is almost full")
        spool.write_atomically(path, data)
        self._written += len(data)

    def _count(self) -> None:
        """Other processes add and remove frames, so only the folder knows the total."""
        started = time.monotonic()
        self._room = self._limit - spool.spooled_bytes(self._store)
        self._written = 0
        try:
            disk = shutil.disk_usage(self._store)
        except OSError:  # not created yet
            self._disk_room = self._limit
        else:
            # Some network file systems report no size at all.
            free = disk.free if disk.total else self._limit
            self._disk_room = free - min(_DISK_ROOM, disk.total // 50)
        # A spool of many files is slow to count, so that takes at most 1% of the time.
        now = time.monotonic()
        self._next_count = now + max(_RECOUNT_SECONDS, 100 * (now - started))
