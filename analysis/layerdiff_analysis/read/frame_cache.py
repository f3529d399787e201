"""The frames of a run that are in memory, and those that are being read ahead."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial

from cachetools import LRUCache

from layerdiff_analysis import threads
from layerdiff_analysis.read.source import RunSource, read_index
from layerdiff_core.format.codec import OpenFrame
from layerdiff_core.format.frame import FrameKey

CACHE_BYTES = 24 << 20  # and as much again is read ahead
_SMALL_BYTES = 8 << 20  # such a frame may stay in case it is wanted again


class FrameCache:
    def __init__(self, source: RunSource) -> None:
        self._source = source
        self._sizes: dict[FrameKey, int] = {}
        self._ahead: dict[FrameKey, Future[OpenFrame]] = {}
        self._held: LRUCache[FrameKey, OpenFrame] = LRUCache(
            CACHE_BYTES, lambda opened: min(opened.size, CACHE_BYTES)
        )

    def index(self, key: FrameKey) -> OpenFrame:
        """The frame, perhaps without its rows."""
        opened = self._held.get(key) or read_index(self._source, key)
        self._sizes[key] = opened.size
        if opened.has_body:
            self._held[key] = opened
        return opened

    def whole(self, key: FrameKey) -> OpenFrame:
        if key not in self._held:
            ahead = self._ahead.pop(key, None)
            self._held[key] = ahead.result() if ahead and not ahead.cancel() else self._read(key)
        return self._held[key]

    def read_ahead(self, keys: Iterable[FrameKey]) -> None:
        """Begin to read the first of these frames, which are wanted next and in this order."""
        wanted, ahead, size = dict.fromkeys(keys), {}, 0
        for key in [key for key, opened in self._held.items() if opened.size > _SMALL_BYTES]:
            if key not in wanted:
                del self._held[key]
        for key in (key for key in wanted if key not in self._held):
            if size and size + self._sizes[key] > CACHE_BYTES:
                break
            ahead[key] = self._ahead.get(key) or threads.start(partial(self._read, key))
            size += self._sizes[key]
        self._ahead = ahead

    def clear(self) -> None:
        self._held.clear()
        self._ahead = {}

    def _read(self, key: FrameKey) -> OpenFrame:
        opened = OpenFrame(self._source.read_frame(key))
        opened.rows  # noqa: B018  It reads the table of forms, which is work for this thread.
        return opened
