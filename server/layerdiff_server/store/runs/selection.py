"""Reading part of a run: the passes in a window of time, or a stretch of its arrivals."""

from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, Connection, and_, func, select, true

from layerdiff_analysis.read.source import read_index
from layerdiff_core.format.buffers import Bytes
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.frame import FrameKey
from layerdiff_server.errors import NotFoundError, SupersededError
from layerdiff_server.store.db.schema import arrivals
from layerdiff_server.store.runs.frames import StoredRun
from layerdiff_server.store.runs.runs import RunRecord
from layerdiff_server.store.runs.window import ALWAYS, Window
from layerdiff_server.store.store import Store

# The kinds of event that hold for all of a stream's later passes.
DESCRIPTION = frozenset({"environment", "model", "unseen", "grafting"})
EVERY_PLACE = range(1 << 62)

_KEYS = select(arrivals.c.stream, arrivals.c.seq)


@dataclass(frozen=True)
class SelectedRun(StoredRun):
    """A `RunSource` that reads like a run that had only the chosen passes.

    Each stream keeps its description, and what lies before the choice does not count as lost.
    A stretch also has the earlier frames that are evidence.
    """

    window: Window = ALWAYS
    stretch: range = EVERY_PLACE
    # How each key that `frame_keys` gave differs from the stored frame.
    _described: set[FrameKey] = field(default_factory=set)  # only its description counts
    _evidence: set[FrameKey] = field(default_factory=set)  # its passes count too
    _straddling: set[FrameKey] = field(default_factory=set)  # some of its passes are outside
    _resuming: dict[FrameKey, int] = field(default_factory=dict)

    def chosen_keys(self) -> list[FrameKey]:
        """The frames in the window and the stretch, without those that are read beside them."""
        whole = self.window.holds(arrivals.c.first_at, arrivals.c.last_at)
        query = _KEYS.add_columns(whole).where(self._of_run, self._chosen)
        with self.store.db.read() as connection:
            found = {FrameKey(*row[:2]): row[2] for row in connection.execute(query)}
        self._straddling.update(key for key, is_whole in found.items() if not is_whole)
        return sorted(found)

    def has_passes(self) -> bool:
        """Whether any chosen frame has one."""
        keys = self.chosen_keys()
        return any(read_index(self, key).frame.passes for key in keys)

    def frame_keys(self) -> list[FrameKey]:
        keys = set(self.chosen_keys())
        if self.window.since is None and not self.stretch.start:
            return sorted(keys)
        with self.store.db.read() as connection:
            if not self._resuming:  # evidence that is named later is for the next stretch
                earlier = arrivals.c.evidence == true(), arrivals.c.place < self.stretch.start
                self._evidence.update(self._keys(connection, *earlier))
            keys |= self._evidence
            for stream in {key.stream for key in keys} - {key.stream for key in self._resuming}:
                self._open(connection, stream, {key for key in keys if key.stream == stream})
        return sorted(keys | self._described)

    def read_frame(self, key: FrameKey, first: int | None = None) -> Bytes:
        is_beside = key in self._described or key in self._evidence
        is_changed = is_beside or key in self._straddling or self._resuming.get(key)
        try:
            data = super().read_frame(key, None if is_changed else first)
        except NotFoundError:
            raise SupersededError("The run was trimmed while it was read. Try again.") from None
        if not is_changed:
            return data
        frame = decode_frame(data)
        frame.resumes_at = max(frame.resumes_at, self._resuming.get(key, 0))
        chosen = [item for item in frame.passes if item.time is None or item.time in self.window]
        frame.passes = [] if key in self._described else chosen
        if is_beside:
            frame.events = [event for event in frame.events if event.kind in DESCRIPTION]
        return encode_frame(frame)

    @property
    def _of_run(self) -> ColumnElement[bool]:
        return arrivals.c.run_pk == self.run.pk

    @property
    def _chosen(self) -> ColumnElement[bool]:
        in_window = self.window.meets(arrivals.c.first_at, arrivals.c.last_at)
        if self.stretch == EVERY_PLACE:
            return in_window
        return and_(in_window, arrivals.c.place.between(self.stretch.start, self.stretch.stop - 1))

    def _open(self, connection: Connection, stream: str, keys: set[FrameKey]) -> None:
        """Find what the stream's frames before the choice leave to those in it."""
        before = arrivals.c.place < self.stretch.start
        if self.window.since is not None:
            before |= arrivals.c.last_at < self.window.since
        where = arrivals.c.stream == stream, before
        described = self._keys(connection, *where, arrivals.c.describes == true()) - keys
        self._described.update(described)
        last = select(arrivals.c.seq + 1).where(self._of_run, *where)
        resumes_at = connection.scalar(last.order_by(arrivals.c.seq.desc()).limit(1))
        self._resuming[min(keys | described)] = resumes_at or 0

    def _keys(self, connection: Connection, *where: ColumnElement[bool]) -> set[FrameKey]:
        return {FrameKey(*row) for row in connection.execute(_KEYS.where(self._of_run, *where))}


def next_place(store: Store, run: RunRecord, place: int) -> int | None:
    """Of the first stored frame at this place or after it."""
    query = select(func.min(arrivals.c.place)).where(
        arrivals.c.run_pk == run.pk, arrivals.c.place >= place
    )
    with store.db.read() as connection:
        found: int | None = connection.scalar(query)
    return found


def time_at(store: Store, run: RunRecord, place: int) -> float:
    """When the passes from this place on begin."""
    query = select(arrivals.c.first_at).where(
        arrivals.c.run_pk == run.pk, arrivals.c.place >= place
    )
    with store.db.read() as connection:
        return connection.scalar(query.order_by(arrivals.c.place).limit(1)) or run.started_at
