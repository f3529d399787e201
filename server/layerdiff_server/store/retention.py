"""Removing old runs, and what nothing refers to any more."""

import time

from sqlalchemy import delete, func, or_, select, true

from layerdiff_core.api import Pruned, Retention
from layerdiff_server.errors import ConflictError, NotFoundError
from layerdiff_server.store.runs import delete_run, run_by_pk
from layerdiff_server.store.schema import comparisons, loose_objects, projects, runs
from layerdiff_server.store.store import Store

_ONE_OFF_COMPARISON_SECONDS = 7 * 24 * 3600
_OBJECTS_AT_ONCE = 200


def prune(store: Store, policy: Retention) -> Pruned:
    """Delete runs from the longest silent on. A baseline or noise run always stays."""
    results = select(func.coalesce(func.sum(comparisons.c.bytes), 0))
    size = runs.c.bytes + results.where(comparisons.c.candidate_pk == runs.c.pk).scalar_subquery()
    pinned = select(projects).where(
        or_(projects.c.baseline_pk == runs.c.pk, projects.c.noise_pk == runs.c.pk)
    )
    query = select(
        runs.c.pk, runs.c.updated_at, size.label("size"), pinned.exists().label("pinned")
    )
    query = query.where(true() if policy.project is None else runs.c.project == policy.project)
    with store.db.read() as connection:
        rows = connection.execute(query.order_by(runs.c.updated_at, runs.c.pk)).all()

    total = sum(int(row.size) for row in rows)
    pruned = Pruned(runs=[], bytes_freed=0, bytes_kept=total)
    age = policy.max_age_seconds
    cutoff = 0.0 if age is None else time.time() - age
    for row in rows:
        too_big = policy.max_bytes is not None and pruned.bytes_kept > policy.max_bytes
        if row.pinned or not (too_big or row.updated_at < cutoff):
            continue
        try:
            with store.db.read() as connection:
                run = run_by_pk(connection, row.pk)
            if not policy.dry_run:
                delete_run(store, run)
            pruned.runs.append(run.ref)
            pruned.bytes_freed += int(row.size)
        except ConflictError:
            continue  # it has just become a baseline
        except NotFoundError:
            pass  # another process has deleted it
        pruned.bytes_kept -= int(row.size)
    if pruned.runs and not policy.dry_run:
        sweep(store)
    return pruned


def sweep(store: Store) -> None:
    """Drop old comparisons that no project stands on, and objects that no frame refers to."""
    standing = select(projects.c.setup).where(projects.c.setup.is_not(None))
    with store.db.write() as connection:
        connection.execute(
            delete(comparisons).where(
                comparisons.c.computed_at < time.time() - _ONE_OFF_COMPARISON_SECONDS,
                comparisons.c.due_at.is_(None),
                comparisons.c.setup.not_in(standing),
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
