"""Storing a frame exactly once."""

import hashlib
import json
import secrets
import time
from typing import Any

from sqlalchemy import Connection, Row, case, delete, func, select, true, update

from layerdiff_core.events import CheckOutcome, Goodbye, ModelDescription
from layerdiff_core.format import limits
from layerdiff_core.format.buffers import Bytes
from layerdiff_core.format.codec import OpenFrame, frame_checksum
from layerdiff_core.format.frame import Frame, RunInfo
from layerdiff_core.format.whole import check_whole_tensors
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import STATISTICS
from layerdiff_server.errors import ConflictError
from layerdiff_server.store.db.database import storable
from layerdiff_server.store.db.schema import arrivals, failed_checks, frames, loose_objects, runs
from layerdiff_server.store.retention.evidence import keep_places
from layerdiff_server.store.runs.frames import event_columns, is_frame
from layerdiff_server.store.runs.nonfinite import Makers, joined, nonfinite_modules
from layerdiff_server.store.runs.runs import RunRecord, add_tags
from layerdiff_server.store.runs.selection import DESCRIPTION
from layerdiff_server.store.store import Store

_COUNTERS = ("frames", "passes", "tokens", "bytes", "streams", "goodbyes", "failed_checks")
_MOST_CALLS = 1 << 31  # that one event can claim, so that the run's total cannot overflow
_UPLOAD_GRACE_SECONDS = 3600  # an object that no commit has claimed by then is swept


def checked_frame(data: Bytes) -> Frame:
    """Decode all of it, so that nothing is stored that could not be read later.

    Its rows are `STATISTICS`, since any bytes are good sums.
    """
    frame = OpenFrame(data).with_rows(STATISTICS)
    for item in frame.passes:
        check_whole_tensors(item)
    return frame


def store_frame(
    store: Store,
    frame: Frame,
    data: Bytes,
    *,
    imported_as: RunInfo | None = None,
    spooled_at: float | None = None,
) -> bool:
    """Commit the frame, and say whether it was new."""
    checksum = frame_checksum(data)
    row: dict[str, Any] = {
        "stream": frame.stream.id,
        "seq": frame.seq,
        "rank": frame.stream.rank,
        "bytes": len(data),
        "checksum": checksum,
        "has_whole": any(item.whole for item in frame.passes),
        **event_columns(frame),
    }
    nonfinite = nonfinite_modules(frame)
    if store.bucket:
        row["object_key"] = _upload(store, frame, data)
    else:
        row["data"] = data
    with store.db.write() as connection:
        run = _locked_run(store, connection, imported_as or frame.run)
        if _has_arrived(connection, run, frame, checksum, is_import=imported_as is not None):
            return False
        connection.execute(frames.insert(), {"run_pk": run.pk, **row})
        if store.bucket:
            connection.execute(
                delete(loose_objects).where(loose_objects.c.object_key == row["object_key"])
            )
        place = _note_arrival(connection, run, frame, spooled_at or time.time())
        _count_frame(store, connection, run.pk, frame, len(data), spooled_at is not None)
        news = (
            _note_failures(store, connection, run.pk, frame),
            _note_nonfinite(connection, run, nonfinite),
        )
        if any(news):
            keep_places(connection, run.pk, range(place, place + 1))
    return True


def _upload(store: Store, frame: Frame, data: Bytes) -> str:
    """Each attempt has a key of its own, so sweeping a failed one never touches a stored frame."""
    assert store.bucket
    key = f"{frame.run.id}/{frame.stream.id}-{frame.seq}-{secrets.token_hex(4)}.ldf"
    with store.db.write() as connection:
        due_at = store.db.now() + _UPLOAD_GRACE_SECONDS
        connection.execute(loose_objects.insert().values(object_key=key, due_at=due_at))
    store.bucket.put(key, bytes(data))
    return key


def _locked_run(store: Store, connection: Connection, run: RunInfo) -> Row[Any]:
    """The run's row. It stays locked, so copies of one frame are taken one after another."""
    query = select(runs).where(runs.c.id == run.id)
    while (found := connection.execute(query.with_for_update(key_share=True)).first()) is None:
        values = run.model_dump(exclude={"tags"}) | dict.fromkeys(_COUNTERS, 0)
        values["git"] = run.git and run.git.model_dump_json()
        insert = store.db.insert(runs).values(
            values | {"model": "", "updated_at": 0, "spooled": False, "nonfinite": "[]"}
        )
        if (
            pk := connection.scalar(insert.on_conflict_do_nothing().returning(runs.c.pk))
        ) is not None:
            add_tags(connection, pk, run.tags)
    if found.project != run.project:
        raise ConflictError(
            f'Run {run.id} is already stored in a project other than "{run.project}". '
            "Delete it there first."
        )
    return found


def _has_arrived(
    connection: Connection, run: Row[Any], frame: Frame, checksum: int, *, is_import: bool
) -> bool:
    stored = connection.scalar(select(frames.c.checksum).where(is_frame(run.pk, *frame.key)))
    if run.trimmed or frame.resumes_at:
        resumes_at = select(func.max(arrivals.c.resumes_at)).where(
            arrivals.c.run_pk == run.pk,
            arrivals.c.describes == true(),
            arrivals.c.stream == frame.stream.id,
        )
        # Skip the checksum of frames before the trim, which were rewritten or removed. Only an
        # import may add one, since a trimmed run's export has its evidence there.
        if frame.seq < max(connection.scalar(resumes_at) or 0, frame.resumes_at):
            return stored is not None or not (is_import or frame.resumes_at)
    if stored not in (None, checksum):
        raise ConflictError(
            f"Frame {frame.seq} of stream {frame.stream.id} is already stored with other content. "
            "Each process must have a stream of its own."
        )
    return stored is not None


def _note_arrival(connection: Connection, run: Row[Any], frame: Frame, sent_at: float) -> int:
    """Give the frame's place. `sent_at` stands in for the times that older agents leave out."""
    times = [sent_at if item.time is None else item.time for item in frame.passes]
    if not times:  # events alone belong to the time of the passes before them
        before = select(arrivals.c.last_at).where(
            arrivals.c.run_pk == run.pk,
            arrivals.c.stream == frame.stream.id,
            arrivals.c.seq < frame.seq,
        )
        last_at = connection.scalar(before.order_by(arrivals.c.seq.desc()).limit(1))
        times = [last_at or run.started_at]
    steps = [item.step for item in frame.passes]
    row = {
        "run_pk": run.pk,
        "place": RunRecord.of(run).end,
        **frame.key._asdict(),
        "arrived_at": time.time(),
        "first_at": min(times),
        "last_at": max(times),
        "first_step": min(steps, default=None),
        "last_step": max(steps, default=None),
        "describes": bool(frame.resumes_at) or any(e.kind in DESCRIPTION for e in frame.events),
        "resumes_at": frame.resumes_at,
    }
    connection.execute(arrivals.insert(), row)
    return int(row["place"])


def _count_frame(
    store: Store, connection: Connection, run_pk: int, frame: Frame, size: int, spooled: bool
) -> None:
    real_tokens = ((item.tokens["flags"] & TokenFlag.PADDING.value) == 0 for item in frame.passes)
    counts = {
        "frames": 1,
        "passes": len(frame.passes),
        "tokens": sum(int(real.sum()) for real in real_tokens),
        "bytes": size,
        "streams": int(frame.seq == 0),
        "goodbyes": int(any(isinstance(event, Goodbye) for event in frame.events)),
        "failed_checks": min(sum(max(event.calls, 1) for event in _failures(frame)), _MOST_CALLS),
        "trimmed": int(frame.resumes_at > 0),  # it was exported after a trim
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


def _failures(frame: Frame) -> list[CheckOutcome]:
    return [e for e in frame.events if isinstance(e, CheckOutcome) and e.status == "failed"]


def _note_failures(store: Store, connection: Connection, run_pk: int, frame: Frame) -> bool:
    """Say whether a module or an operator fails here for the first time."""
    rows = [_failure_row(run_pk, event) for event in _failures(frame)]
    insert = store.db.insert(failed_checks).on_conflict_do_nothing()
    return bool(rows and connection.execute(insert.returning(failed_checks.c.digest), rows).all())


def _note_nonfinite(connection: Connection, run: Row[Any], modules: Makers) -> bool:
    """Say whether a module makes NaN or Inf here for the first time."""
    known = json.loads(run.nonfinite or "[]")
    if (listed := joined(known, modules)) == known:
        return False
    connection.execute(update(runs).where(runs.c.pk == run.pk).values(nonfinite=json.dumps(listed)))
    return True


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
