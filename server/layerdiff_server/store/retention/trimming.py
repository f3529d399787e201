"""Removing a run's oldest frames while it goes on.

Evidence stays. So does each stream's first frame, which takes over the description from the
frames that go, and says where the stream resumes. The run then reads and exports like any other.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, Row, Select, delete, select, update

from layerdiff_core.events import Event, TokenTexts
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.frame import Frame, FrameKey, StreamInfo
from layerdiff_server.errors import LostFrameError
from layerdiff_server.store.db.schema import arrivals, frames, runs
from layerdiff_server.store.runs.frames import StoredRun, decode_events, event_columns, is_frame
from layerdiff_server.store.runs.runs import RunRecord, lock_run, release_objects
from layerdiff_server.store.runs.selection import DESCRIPTION
from layerdiff_server.store.store import Store

_FRAMES_AT_ONCE = 200  # ingest waits meanwhile


def trimmable(store: Store, run: RunRecord) -> Iterator[Row[Any]]:
    """Oldest first, each with `place`, `arrived_at` and `bytes`."""
    place = -1
    while True:
        with store.db.read() as connection:
            rows = connection.execute(_oldest(run).where(arrivals.c.place > place)).all()
        if not rows:
            return
        yield from rows
        place = rows[-1].place


def trim_run(store: Store, run: RunRecord, last_place: int) -> None:
    """Remove the frames that `trimmable` gives, up to and with this one."""
    due = _oldest(run).add_columns(frames.c.events).where(arrivals.c.place <= last_place)
    while True:
        with store.db.write() as connection:
            lock_run(connection, run)
            rows = sorted(connection.execute(due), key=lambda row: (row.stream, row.seq))
            if not rows:
                return
            streams = groupby(rows, lambda row: row.stream)
            freed = sum(_trim_stream(store, connection, run, list(each)) for _, each in streams)
            values = {"bytes": runs.c.bytes - freed, "trimmed": runs.c.trimmed + 1}
            connection.execute(update(runs).where(runs.c.pk == run.pk).values(values))


def _oldest(run: RunRecord) -> Select[Any]:
    is_bare_head = (arrivals.c.resumes_at > 0) & arrivals.c.first_step.is_(None)
    return (
        select(arrivals, frames.c.bytes)
        .join(frames)
        .where(arrivals.c.run_pk == run.pk, ~arrivals.c.evidence, ~is_bare_head)
        .order_by(arrivals.c.place)
        .limit(_FRAMES_AT_ONCE)
    )


def _trim_stream(
    store: Store, connection: Connection, run: RunRecord, rows: Sequence[Row[Any]]
) -> int:
    """Remove these frames of one stream, and give the bytes freed."""
    stream = rows[0].stream
    of_stream = (frames.c.run_pk == run.pk) & (frames.c.stream == stream)
    first = select(arrivals.c.place, frames.c.seq, frames.c.rank, frames.c.bytes, frames.c.events)
    stored = connection.execute(
        first.join(frames).where(of_stream).order_by(frames.c.seq).limit(1)
    ).one()
    try:
        head = decode_frame(StoredRun(store, run).read_frame(FrameKey(stream, stored.seq)))
    except LostFrameError:  # one lost object must not stop retention
        info = StreamInfo(id=stream, rank=stored.rank, world_size=stored.rank + 1)
        head = Frame(run.info, info, stored.seq, [], decode_events(stored.events))

    arrival: dict[str, Any] = {"describes": True}
    gone = [row for row in rows if row.seq != head.seq]
    if len(gone) < len(rows):
        head.passes, head.events = [], _lasting(head.events)
        arrival |= {"first_step": None, "last_step": None}
    inherited = [event for row in gone for event in _lasting(decode_events(row.events))]
    head.events = _merged(head.events + inherited)
    head.resumes_at = arrival["resumes_at"] = max(head.resumes_at, rows[-1].seq + 1)
    data = encode_frame(head)

    is_gone = of_stream & frames.c.seq.in_([row.seq for row in gone])
    is_head = is_frame(run.pk, *head.key)
    release_objects(connection, is_gone)
    release_objects(connection, is_head)
    connection.execute(delete(frames).where(is_gone))
    has_whole = any(item.whole for item in head.passes)
    values = {"data": data, "object_key": None, "bytes": len(data), "has_whole": has_whole}
    connection.execute(update(frames).where(is_head).values(values | event_columns(head)))
    connection.execute(
        update(arrivals)
        .where(arrivals.c.run_pk == run.pk, arrivals.c.place == stored.place)
        .values(arrival)
    )
    return int(sum(row.bytes for row in gone) + stored.bytes - len(data))


def _lasting(events: list[Event]) -> list[Event]:
    return [event for event in events if event.kind in DESCRIPTION | {"token_texts", "goodbye"}]


def _merged(events: list[Event]) -> list[Event]:
    """With no repeats, so that the first frame does not grow with every trim."""
    texts = {k: v for e in events if isinstance(e, TokenTexts) for k, v in e.texts.items()}
    rest = {e.model_dump_json(): e for e in events if not isinstance(e, TokenTexts)}
    return [*rest.values(), *([TokenTexts(texts=texts)] if texts else [])]
