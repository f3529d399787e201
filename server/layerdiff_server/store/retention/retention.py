"""Removing old runs, the old frames of runs that go on, and what nothing refers to any more."""

import heapq
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Row, case, delete, func, or_, select, true

from layerdiff_core.models.api import Control, Pruned, Retention
from layerdiff_core.models.tags import ASIDE_TAG
from layerdiff_server.errors import ConflictError, NotFoundError
from layerdiff_server.store.db.schema import comparisons, loose_objects, projects, runs, tags
from layerdiff_server.store.retention.trimming import trim_run, trimmable
from layerdiff_server.store.runs.runs import RunRecord, delete_run
from layerdiff_server.store.store import Store

SILENCE_SECONDS = 300  # with no frame and no poll for this long, a run's processes are gone

_ONE_OFF_COMPARISON_SECONDS = 7 * 24 * 3600
_WINDOW_COMPARISON_SECONDS = 3600
_OBJECTS_AT_ONCE = 200


class _Piece(NamedTuple):
    """What can go as one: a run, or one frame of a run that goes on."""

    time: float
    size: int
    run: RunRecord
    place: int | None = None


def prune(store: Store, policy: Retention, *, just_started: bool = False) -> Pruned:
    """Remove the oldest data first. A baseline or noise run always stays whole.

    A server that has `just_started` cannot tell yet which agents are still there.
    """
    rows = _sized_runs(store, policy.project)
    going_on = {row.pk for row in rows if _goes_on(row, just_started)}
    free = [row for row in rows if not row.pinned]
    ended = [
        _Piece(row.updated_at, int(row.size), RunRecord.of(row))
        for row in free
        if row.pk not in going_on
    ]
    running = [
        _frames(store, RunRecord.of(row)) for row in free if row.pk in going_on and not row.awaited
    ]

    pruned = Pruned(runs=[], bytes_freed=0, bytes_kept=sum(int(row.size) for row in rows))
    age, trims = policy.max_age_seconds, {}
    cutoff = 0.0 if age is None else time.time() - age
    for piece in heapq.merge(ended, *running, key=lambda piece: piece.time):
        too_big = policy.max_bytes is not None and pruned.bytes_kept > policy.max_bytes
        if not (too_big or piece.time < cutoff):
            break
        try:
            if piece.place is not None:
                trims[piece.run] = piece.place
            else:
                if not policy.dry_run:
                    delete_run(store, piece.run)
                pruned.runs.append(piece.run.ref)
            pruned.bytes_freed += piece.size
        except ConflictError:
            continue  # it has just become a baseline
        except NotFoundError:
            pass  # another process has deleted it
        pruned.bytes_kept -= piece.size

    pruned.trimmed = [run.ref for run in trims]
    if not policy.dry_run and (trims or pruned.runs):
        for run, place in trims.items():
            with suppress(NotFoundError):
                trim_run(store, run, place)
        sweep(store)
    return pruned


def _sized_runs(store: Store, project: str | None) -> list[Row[Any]]:
    """From the longest silent on."""
    of_run = comparisons.c.candidate_pk == runs.c.pk
    results = select(func.coalesce(func.sum(comparisons.c.bytes), 0)).where(of_run)
    pinned = select(projects).where(
        or_(projects.c.baseline_pk == runs.c.pk, projects.c.noise_pk == runs.c.pk)
    )
    # Someone waits for a comparison that is reading it, and a trim would make that start over.
    awaited = select(comparisons.c.pk).where(
        of_run, comparisons.c.due_at == 0, comparisons.c.lease_until > store.db.now()
    )
    query = select(
        runs,
        (runs.c.bytes + results.scalar_subquery()).label("size"),
        pinned.exists().label("pinned"),
        awaited.exists().label("awaited"),
    ).where(true() if project is None else runs.c.project == project)
    with store.db.read() as connection:
        return list(connection.execute(query.order_by(runs.c.updated_at, runs.c.pk)))


def _goes_on(row: Row[Any], just_started: bool) -> bool:
    """An agent with no server polls unseen, so a paused run is always taken to go on."""
    if RunRecord.of(row).state == "finished":
        return False
    is_paused = Control.model_validate_json(row.control or "{}").enabled is False
    is_heard = time.time() - max(row.updated_at, row.polled_at) < SILENCE_SECONDS
    return is_paused or is_heard or just_started


def _frames(store: Store, run: RunRecord) -> Iterator[_Piece]:
    return (_Piece(row.arrived_at, row.bytes, run, row.place) for row in trimmable(store, run))


def sweep(store: Store) -> None:
    """Drop old comparisons that no project stands on, and objects that no frame refers to."""
    standing = select(projects.c.setup).where(projects.c.setup.is_not(None))
    # The runs of an isolation exist only for its report, so it stays listed as long as they do.
    aside = select(tags.c.run_pk).where(tags.c.tag == ASIDE_TAG)
    # "The last hour" is another window each time that it is asked for.
    is_window = comparisons.c.since.is_not(None) | comparisons.c.until.is_not(None)
    lifetime = case((is_window, _WINDOW_COMPARISON_SECONDS), else_=_ONE_OFF_COMPARISON_SECONDS)
    with store.db.write() as connection:
        connection.execute(
            delete(comparisons).where(
                comparisons.c.computed_at < time.time() - lifetime,
                comparisons.c.due_at.is_(None),
                comparisons.c.setup.not_in(standing),
                is_window | comparisons.c.candidate_pk.not_in(aside),
            )
        )
    store.db.release_space()
    while store.bucket:
        due = select(loose_objects.c.object_key).where(loose_objects.c.due_at <= store.db.now())
        with store.db.read() as connection:
            keys = connection.scalars(due.limit(_OBJECTS_AT_ONCE)).all()
        if not keys:
            break
        store.bucket.delete(keys)
        with store.db.write() as connection:
            connection.execute(delete(loose_objects).where(loose_objects.c.object_key.in_(keys)))
