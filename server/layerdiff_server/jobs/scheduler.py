"""Turning changed runs into jobs. Ingest only marks a run, so that it stays one short write."""

from collections import defaultdict

from sqlalchemy import select, update

from layerdiff_core.models.tags import ASIDE_TAG
from layerdiff_server.jobs.announcer import announce
from layerdiff_server.store.comparisons import queue
from layerdiff_server.store.db.schema import comparisons, projects, runs
from layerdiff_server.store.runs.listing import Standing, has_tag
from layerdiff_server.store.runs.projects import read_project
from layerdiff_server.store.store import Store

DEBOUNCE_SECONDS = 0.5  # from a run's first new frame, so a busy run is not put off for ever

_RUNS_AT_ONCE = 500


def schedule(store: Store, debounce: float = DEBOUNCE_SECONDS) -> bool:
    """Queue a batch of changed runs, and say whether there were any."""
    changed = select(runs.c.pk, runs.c.project, runs.c.failed_checks)
    changed = changed.where(runs.c.changed_at <= store.db.now() - debounce).limit(_RUNS_AT_ONCE)
    with store.db.read() as connection:
        if connection.execute(changed.limit(1)).first() is None:
            return False
    with store.db.write() as connection:
        rows = connection.execute(changed.with_for_update(skip_locked=True, key_share=True)).all()
        by_project = defaultdict(list)
        for row in rows:
            by_project[row.project].append(row)
        for name, members in sorted(by_project.items()):
            project = read_project(connection, name)
            if project.webhook:
                announce(store, connection, [row.pk for row in members if row.failed_checks])
            if setup := project.setup:
                pks = {row.pk for row in members}
                if setup.baseline.pk in pks or (setup.noise and setup.noise.pk in pks):
                    queue.enqueue_all(store, connection, setup)
                aside = select(runs.c.pk).where(runs.c.pk.in_(pks), has_tag(ASIDE_TAG))
                if candidates := list(pks - {setup.baseline.pk, *connection.scalars(aside)}):
                    queue.enqueue(store, connection, setup, candidates, urgent=False)
        seen = runs.c.pk.in_([row.pk for row in rows])
        connection.execute(update(runs).where(seen).values(changed_at=None))
    return bool(rows)


def find_forgotten(store: Store) -> None:
    """Mark the runs whose verdict is stale with no job to mend it, as after an upgrade."""
    queue.outdate_abandoned(store)
    with store.db.read() as connection:
        names = connection.scalars(
            select(projects.c.name).where(projects.c.setup.is_not(None))
        ).all()
    for name in names:
        with store.db.write() as connection:
            standing = Standing(read_project(connection, name).setup)
            forgotten = (
                select(runs.c.pk).select_from(standing.runs_with_comparisons).correlate(None)
            )
            forgotten = forgotten.where(
                runs.c.project == name,
                runs.c.changed_at.is_(None),
                comparisons.c.due_at.is_(None),
                standing.pending,
            )
            connection.execute(update(runs).where(runs.c.pk.in_(forgotten)).values(changed_at=0))
