"""Comparisons as jobs. A request takes a ticket; a worker leases the job and serves the tickets."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, and_, case, delete, exc, func, select, update

from layerdiff_analysis import ANALYSIS_VERSION
from layerdiff_core.models.report import CompareOptions
from layerdiff_server.errors import NotFoundError
from layerdiff_server.store.db.schema import comparisons
from layerdiff_server.store.runs import processes
from layerdiff_server.store.runs.projects import Setup
from layerdiff_server.store.runs.runs import RunRecord, run_by_pk
from layerdiff_server.store.runs.window import ALWAYS, Window
from layerdiff_server.store.store import Store

LEASE_SECONDS = 10.0  # how long the job of a killed worker waits
KEPT_WINDOWS = 16  # finished comparisons of one run that have a window of time

_FREE_ATTEMPTS = 5  # a job that keeps killing its workers then waits longer each time
_HEAD_START_SECONDS = 5.0
_DELETED = "The comparison is gone: one of its runs was deleted, or it expired. Start it again."


@dataclass(frozen=True)
class Pairing(Setup):
    candidate: RunRecord
    window: Window = ALWAYS  # over the candidate's passes

    @property
    def key(self) -> str:
        times = f" {self.window.since} {self.window.until}" if self.window else ""
        return super().key + times

    @property
    def row(self) -> ColumnElement[bool]:
        return and_(
            comparisons.c.setup == self.key, comparisons.c.candidate_pk == self.candidate.pk
        )

    def is_answered_by(self, row: Row[Any]) -> bool:
        """Whether the stored outcome has seen all of this pairing's frames, and still holds."""
        return bool(
            row.analysis_version == ANALYSIS_VERSION
            and row.candidate_frames >= self.candidate.frames
            and row.setup_frames >= self.frames
            and processes.are_running(processes.decode(row.running), self.candidate.updated_at)
        )

    @property
    def never_ends(self) -> bool:
        """Whether the candidate is compared a stretch at a time, however it is asked for."""
        is_open = self.candidate.state == "live" or self.candidate.trimmed > 0
        return bool(self.options.audit) or (is_open and not self.window)

    def is_satisfied_by(self, row: Row[Any]) -> bool:
        """Whether the stored outcome is what a caller who asks for this pairing gets."""
        return self.is_answered_by(row) and (self.never_ends or not row.stretch_start)


@dataclass(frozen=True)
class Lease:
    id: str
    row: Row[Any]  # as it was claimed
    pairing: Pairing

    @property
    def held(self) -> ColumnElement[bool]:
        return and_(comparisons.c.pk == self.row.pk, comparisons.c.lease == self.id)


class LeaseLostError(Exception):
    """Another worker has taken the job, or its comparison was deleted."""


def find(store: Store, which: ColumnElement[bool]) -> Row[Any] | None:
    """The comparison's row, with `leased` added."""
    leased = (comparisons.c.lease_until > store.db.now()).label("leased")
    with store.db.read() as connection:
        return connection.execute(select(comparisons, leased).where(which)).first()


def get(store: Store, pk: int) -> Row[Any]:
    if (row := find(store, comparisons.c.pk == pk)) is None:
        raise NotFoundError(_DELETED)
    return row


def pairing_of(connection: Connection, row: Row[Any]) -> Pairing:
    return Pairing(
        run_by_pk(connection, row.baseline_pk),
        row.noise_pk and run_by_pk(connection, row.noise_pk),
        CompareOptions.model_validate_json(row.options),
        run_by_pk(connection, row.candidate_pk),
        Window(row.since, row.until),
    )


def enqueue(
    store: Store, connection: Connection, setup: Setup, candidates: Sequence[int], *, urgent: bool
) -> None:
    """Take a ticket for each candidate. Urgent jobs go before all the others."""
    due_at = 0.0 if urgent else connection.execute(select(store.db.now())).scalar_one()
    shared = {
        "setup": setup.key,
        "baseline_pk": setup.baseline.pk,
        "noise_pk": setup.noise and setup.noise.pk,
        "options": setup.options.model_dump_json(exclude_defaults=True),
        **vars(setup.window if isinstance(setup, Pairing) else ALWAYS),
        "due_at": due_at,
        "requested": 1,
        **dict.fromkeys(
            ("served", "lease_until", "attempts", "progress", "tile_count", "bytes"), 0
        ),
    }
    upsert = store.db.insert(comparisons).on_conflict_do_update(
        index_elements=["setup", "candidate_pk"],
        set_={
            "requested": comparisons.c.requested + 1,
            "due_at": due_at if urgent else func.coalesce(comparisons.c.due_at, due_at),
        },
    )
    connection.execute(upsert, [{**shared, "candidate_pk": pk} for pk in sorted(candidates)])


def request(store: Store, pairing: Pairing) -> tuple[int, int]:
    """Queue the comparison urgently, and give its key and the ticket."""
    try:
        with store.db.write() as connection:
            enqueue(store, connection, pairing, [pairing.candidate.pk], urgent=True)
            query = select(comparisons.c.pk, comparisons.c.requested).where(pairing.row)
            pk, ticket = connection.execute(query).one()
            if pairing.window and ticket == 1:
                _drop_old_windows(connection, pairing.candidate)
    except exc.IntegrityError:
        raise NotFoundError(_DELETED) from None
    return pk, ticket


def _drop_old_windows(connection: Connection, run: RunRecord) -> None:
    """Each use of "the last hour" is a new window, and each window has a whole set of tiles."""
    finished = select(comparisons.c.pk).where(
        comparisons.c.candidate_pk == run.pk,
        comparisons.c.since.is_not(None) | comparisons.c.until.is_not(None),
        comparisons.c.due_at.is_(None),
    )
    oldest = finished.order_by(comparisons.c.computed_at.desc()).offset(KEPT_WINDOWS)
    connection.execute(delete(comparisons).where(comparisons.c.pk.in_(oldest)))


def unfinished(store: Store, pks: Collection[int]) -> set[int]:
    """Those of these comparisons that are still queued or running."""
    query = select(comparisons.c.pk).where(comparisons.c.pk.in_(pks), comparisons.c.due_at == 0)
    with store.db.read() as connection:
        return set(connection.scalars(query))


def outdate_abandoned(store: Store) -> None:
    """Outdate the verdicts that waited for requests from a process which has since died."""
    query = select(comparisons.c.pk, comparisons.c.running, comparisons.c.computed_at)
    with store.db.read() as connection:
        rows = connection.execute(query.where(comparisons.c.running.is_not(None))).all()
    dead = [pk for pk, text, at in rows if not processes.are_running(processes.decode(text), at)]
    if dead:
        with store.db.write() as connection:
            outdated = update(comparisons).values(candidate_frames=0, running=None)
            connection.execute(outdated.where(comparisons.c.pk.in_(dead)))


def enqueue_all(store: Store, connection: Connection, setup: Setup) -> None:
    """Take a ticket for every comparison that exists under the setup."""
    due_at = func.coalesce(comparisons.c.due_at, store.db.now())
    connection.execute(
        update(comparisons)
        .where(comparisons.c.setup == setup.key)
        .values(requested=comparisons.c.requested + 1, due_at=due_at)
    )


def claim(
    store: Store,
    pk: int | None = None,
    *,
    urgent_only: bool = False,
    warm_here: Sequence[int] | None = None,
) -> Lease | None:
    """Lease the job that is most overdue, or the given one even before its time.

    With `warm_here`, jobs that are warm in another worker are left to it for a while.
    """
    now = store.db.now()
    wanted = comparisons.c.due_at <= (0 if urgent_only else now)
    if warm_here is not None:
        overdue = comparisons.c.due_at <= now - _HEAD_START_SECONDS
        wanted &= ~comparisons.c.warm | comparisons.c.pk.in_(warm_here) | overdue
    if pk is not None:
        wanted = and_(comparisons.c.pk == pk, comparisons.c.due_at.is_not(None))
    free = select(comparisons).where(wanted, comparisons.c.lease_until <= now)
    free = free.order_by(comparisons.c.due_at, comparisons.c.pk.desc()).limit(1)
    with store.db.read() as connection:  # an idle worker never takes SQLite's write lock
        if connection.execute(free).first() is None:
            return None
    with store.db.write() as connection:
        row = connection.execute(free.with_for_update(skip_locked=True, key_share=True)).first()
        if row is None:
            return None
        lease = Lease(secrets.token_hex(16), row, pairing_of(connection, row))
        values = {"lease": lease.id, "lease_until": store.db.now() + LEASE_SECONDS, "progress": 0}
        values["attempts"] = row.attempts + 1
        if row.attempts >= _FREE_ATTEMPTS:
            values["due_at"] = now + LEASE_SECONDS * 2 ** min(row.attempts - _FREE_ATTEMPTS, 8)
        connection.execute(update(comparisons).where(comparisons.c.pk == row.pk).values(values))
    return lease


def renew(store: Store, connection: Connection, lease: Lease, /, **values: Any) -> None:
    """Extend the lease. Every write for a job starts here, so a replaced worker writes nothing."""
    values.setdefault("lease_until", store.db.now() + LEASE_SECONDS)
    if not connection.execute(update(comparisons).where(lease.held).values(values)).rowcount:
        raise LeaseLostError


def finish(store: Store, connection: Connection, lease: Lease, pause: float, **values: Any) -> None:
    """Serve the tickets taken before the claim. Later ones bring the job back after `pause`."""
    due_at = case((comparisons.c.requested > lease.row.requested, store.db.now() + pause))
    values |= {"served": lease.row.requested, "due_at": due_at, "attempts": 0, "progress": 0}
    renew(store, connection, lease, lease=None, lease_until=0, **values)


def release(store: Store, lease: Lease, pause: float) -> None:
    """Give the job back unfinished."""
    values = {"lease": None, "lease_until": 0, "due_at": store.db.now() + pause, "attempts": 0}
    with store.db.write() as connection:
        connection.execute(update(comparisons).where(lease.held).values(values))


def queued_count(store: Store) -> int:
    query = select(func.count()).where(comparisons.c.due_at.is_not(None))
    with store.db.read() as connection:
        return connection.execute(query).scalar_one()
