"""Reading stored frames and their events."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter
from sqlalchemy import ColumnElement, and_, func, select

from layerdiff_core.events import Event, EventModel
from layerdiff_core.format.buffers import Bytes
from layerdiff_core.format.frame import Frame, FrameKey, RunInfo
from layerdiff_core.models.api import FrameEntry, Page
from layerdiff_server.errors import NotFoundError, UnavailableError
from layerdiff_server.store.db.schema import arrivals, frames
from layerdiff_server.store.runs.runs import RunRecord
from layerdiff_server.store.runs.window import ALWAYS, Window
from layerdiff_server.store.store import Store

EVENTS = TypeAdapter(list[Event], config=ConfigDict(ser_json_inf_nan="constants"))

_Kind = TypeVar("_Kind", bound=EventModel)
_IN_ORDER = (frames.c.stream, frames.c.seq)


@dataclass(frozen=True)
class StoredRun:
    """A `RunSource`. It follows the run as it grows."""

    store: Store
    run: RunRecord

    @property
    def info(self) -> RunInfo:
        return self.run.info

    def frame_keys(self) -> list[FrameKey]:
        return _keys(self.store, self.run)

    def keys_with_whole_tensors(self) -> list[FrameKey]:
        return _keys(self.store, self.run, frames.c.has_whole)

    def read_frame(self, key: FrameKey, first: int | None = None) -> Bytes:
        where = is_frame(self.run.pk, *key)
        if data := self.store.db.read_blob(frames.c.data, where, first):
            return data
        with self.store.db.read() as connection:
            object_key = connection.scalar(select(frames.c.object_key).where(where))
        if object_key is None:
            raise NotFoundError(
                f'Run "{self.run.name}" has no frame {key.seq} in stream {key.stream}. '
                "It has not arrived, or it has been trimmed or deleted."
            )
        if self.store.bucket is None:
            raise UnavailableError(
                f'The frames of run "{self.run.name}" are in S3. Set LAYERDIFF_S3_URL here too.'
            )
        return self.store.bucket.get(object_key, first)


def event_columns(frame: Frame) -> dict[str, Any]:
    return {
        "event_kinds": f" {' '.join(sorted({event.kind for event in frame.events}))} ",
        "events": zlib.compress(EVENTS.dump_json(frame.events), 1) if frame.events else None,
    }


def decode_events(column: bytes | None) -> list[Event]:
    return EVENTS.validate_json(zlib.decompress(column)) if column else []


def events(
    store: Store, run: RunRecord, kind: type[_Kind], window: Window = ALWAYS
) -> Iterator[tuple[int, _Kind]]:
    """The run's events of one class, each with its rank, in order within each process.

    `window` chooses among the frames that carried them.
    """
    name = kind.model_fields["kind"].default
    query = select(*_IN_ORDER, frames.c.rank).join(arrivals).order_by(*_IN_ORDER)
    query = query.where(
        arrivals.c.run_pk == run.pk,
        window.meets(arrivals.c.first_at, arrivals.c.last_at),
        frames.c.event_kinds.contains(f" {name} ", autoescape=True),
    )
    with store.db.read() as connection:
        found = connection.execute(query).all()
    for stream, seq, rank in found:
        with store.db.read() as connection:  # it may have been trimmed since
            column = connection.scalar(select(frames.c.events).where(is_frame(run.pk, stream, seq)))
        for event in decode_events(column):
            if isinstance(event, kind):
                yield rank, event


def list_frames(store: Store, run: RunRecord, limit: int, offset: int) -> Page[FrameEntry]:
    of_run = frames.c.run_pk == run.pk
    query = select(*_IN_ORDER, frames.c.rank, frames.c.bytes).where(of_run).order_by(*_IN_ORDER)
    with store.db.read() as connection:
        rows = connection.execute(query.limit(limit).offset(offset)).mappings()
        items = [FrameEntry.model_validate(row) for row in rows]
        total = connection.execute(select(func.count()).where(of_run)).scalar_one()
    return Page[FrameEntry](items=items, total=total, limit=limit, offset=offset)


def is_frame(run_pk: int, stream: str, seq: int) -> ColumnElement[bool]:
    return and_(frames.c.run_pk == run_pk, frames.c.stream == stream, frames.c.seq == seq)


def _keys(store: Store, run: RunRecord, *where: ColumnElement[bool]) -> list[FrameKey]:
    query = select(*_IN_ORDER).where(frames.c.run_pk == run.pk, *where).order_by(*_IN_ORDER)
    with store.db.read() as connection:
        return [FrameKey(*row) for row in connection.execute(query)]
