"""Storing a frame exactly once."""

import hashlib
import secrets
import time
import zlib
from typing import Any

from sqlalchemy import Connection, case, delete, select, update

from layerdiff_core import limits
from layerdiff_core.codec import decode_frame, frame_checksum
from layerdiff_core.events import CheckOutcome, Goodbye, ModelDescription
from layerdiff_core.frame import Frame, RunInfo
from layerdiff_core.records import TokenFlag
from layerdiff_core.whole import check_whole_tensors
from layerdiff_server.errors import ConflictError
from layerdiff_server.store.database import storable
from layerdiff_server.store.frames import EVENTS
from layerdiff_server.store.runs import add_tags
from layerdiff_server.store.schema import failed_checks, frames, loose_objects, runs
from layerdiff_server.store.store import Store

_COUNTERS = ("frames", "passes", "tokens", "bytes", "streams", "goodbyes", "failed_checks")
_MOST_CALLS = 1 << 31  # that one event can claim, so that the run's total cannot overflow
_UPLOAD_GRACE_SECONDS = 3600  # an object that no commit has claimed by then is swept


def checked_frame(data: bytes) -> Frame:
    """Decode all of it, so that nothing is stored that could not be read later."""
    frame = decode_frame(data)
    for item in frame.passes:
        check_whole_tensors(item)
    return frame


def store_frame(
    store: Store, frame: Frame, data: bytes, *, run: RunInfo | None = None, spooled: bool = False
) -> bool:
    """Commit the frame, and say whether it was new. `run` stands over the frame's own."""
    run = run or frame.run
    checksum = frame_checksum(data)
    row: dict[str, Any] = {
        "stream": frame.stream.id,
        "seq": frame.seq,
        "rank": frame.stream.rank,
        "bytes": len(data),
        "checksum": checksum,
        "has_whole": any(item.whole for item in frame.passes),
        "event_kinds": f" {' '.join(sorted({event.kind for event in frame.events}))} ",
        "events": zlib.compress(EVENTS.dump_json(frame.events), 1) if frame.events else None,
    }
    if store.bucket:
        row["object_key"] = _upload(store, frame, data)
    else:
        row["data"] = data
    with store.db.write() as connection:
        run_pk = _locked_run(store, connection, run)
        if _has_arrived(connection, run_pk, frame, checksum):
            return False
        connection.execute(frames.insert(), {"run_pk": run_pk, **row})
        if store.bucket:
            connection.execute(
                delete(loose_objects).where(loose_objects.c.object_key == row["object_key"])
            )
        _count_frame(store, connection, run_pk, frame, len(data), spooled)
    return True


def _upload(store: Store, frame: Frame, data: bytes) -> str:
    """Each attempt has a key of its own, so sweeping a failed one never touches a stored frame."""
    assert store.bucket
    key = f"{frame.run.id}/{frame.stream.id}-{frame.seq}-{secrets.token_hex(4)}.ldf"
    with store.db.write() as connection:
        due_at = store.db.now() + _UPLOAD_GRACE_SECONDS
        connection.execute(loose_objects.insert().values(object_key=key, due_at=due_at))
    store.bucket.put(key, data)
    return key


def _locked_run(store: Store, connection: Connection, run: RunInfo) -> int:
    """The run's key. Its row stays locked, so copies of one frame are taken one after another."""
    query = select(runs.c.pk, runs.c.project).where(runs.c.id == run.id)
    while (found := connection.execute(query.with_for_update(key_share=True)).first()) is None:
        values = run.model_dump(exclude={"tags"}) | dict.fromkeys(_COUNTERS, 0)
        insert = store.db.insert(runs).values(
            values | {"model": "", "updated_at": 0, "spooled": False}
        )
        if (
            pk := connection.scalar(insert.on_conflict_do_nothing().returning(runs.c.pk))
        ) is not None:
            add_tags(connection, pk, run.tags)
            return int(pk)
    if found.project != run.project:
        raise ConflictError(
            f'Run {run.id} is already stored in a project other than "{run.project}". '
            "Delete it there first."
        )
    return int(found.pk)


def _has_arrived(connection: Connection, run_pk: int, frame: Frame, checksum: int) -> bool:
    stored = connection.scalar(
        select(frames.c.checksum).where(
            frames.c.run_pk == run_pk, frames.c.stream == frame.stream.id, frames.c.seq == frame.seq
        )
    )
    if stored not in (None, checksum):
        raise ConflictError(
            f"Frame {frame.seq} of stream {frame.stream.id} is already stored with other content. "
            "Each process must have a stream of its own."
        )
    return stored is not None


def _count_frame(
    store: Store, connection: Connection, run_pk: int, frame: Frame, size: int, spooled: bool
) -> None:
    failures = [e for e in frame.events if isinstance(e, CheckOutcome) and e.status == "failed"]
    real_tokens = ((item.tokens["flags"] & TokenFlag.PADDING.value) == 0 for item in frame.passes)
    counts = {
        "frames": 1,
        "passes": len(frame.passes),
        "tokens": sum(int(real.sum()) for real in real_tokens),
        "bytes": size,
        "streams": int(frame.seq == 0),
        "goodbyes": int(any(isinstance(event, Goodbye) for event in frame.events)),
        "failed_checks": min(sum(max(event.calls, 1) for event in failures), _MOST_CALLS),
    }
    values: dict[str, Any] = {name: runs.c[name] + count for name, count in counts.items() if count}
    values["updated_at"] = time.time()
    values["changed_at"] = case(
        (runs.c.changed_at.is_(None), store.db.now()), else_=runs.c.changed_at
    )
    if spooled:
        values["spooled"] = True
    if model := next((e for e in frame.events if isinstance(e, ModelDescription)), None):
        name = storable(model.source or model.root, limits.MODULE_LENGTH)
        values["model"] = case((runs.c.model == "", name), else_=runs.c.model)
    connection.execute(update(runs).where(runs.c.pk == run_pk).values(values))
    if failures:
        rows = [_failure_row(run_pk, event) for event in failures]
        connection.execute(store.db.insert(failed_checks).on_conflict_do_nothing(), rows)


def _failure_row(run_pk: int, event: CheckOutcome) -> dict[str, Any]:
    module, op = storable(event.module), storable(event.op)
    return {
        "run_pk": run_pk,
        "digest": hashlib.sha256(f"{event.check}\0{module}\0{op}".encode()).hexdigest()[:32],
        "check_name": event.check,
        "module": module,
        "op": op,
        "message": storable(event.message),
    }
