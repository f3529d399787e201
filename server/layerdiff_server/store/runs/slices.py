"""Handing out a run's frames, a slice at a time, to the processes that replay them."""

from sqlalchemy import ColumnElement, Connection, and_, delete, func, select, true, update

from layerdiff_core.models.api import Slice
from layerdiff_server.store.db.schema import arrivals, audit_slices
from layerdiff_server.store.retention.evidence import keep_places
from layerdiff_server.store.runs.runs import RunRecord, lock_run
from layerdiff_server.store.runs.window import Window
from layerdiff_server.store.store import Store

SLICE_TOKENS = 1000
FALSE_ALARMS_A_DAY = 0.002
LEASE_SECONDS = 300.0  # how long the slice of a killed auditor waits
_MOST_BEHIND = 50 * SLICE_TOKENS  # in a live run
_DAY = 86_400


def slice_after(store: Store, run: RunRecord, place: int, window: Window) -> Slice | None:
    with store.db.read() as connection:
        span = _span(connection, run, place, window)
        return _slice(connection, run, span, window, place // SLICE_TOKENS + 1) if span else None


def claim_slice(store: Store, run: RunRecord, window: Window) -> Slice | None:
    """Lease an abandoned slice, or else the next one that no auditor has had."""
    own, now = audit_slices.c.run_pk == run.pk, store.db.now()
    with store.db.write() as connection:
        lock_run(connection, run)
        reached = connection.scalar(select(func.max(audit_slices.c.stop)).where(own)) or 0
        is_old = and_(audit_slices.c.claimed_at < now - _DAY, audit_slices.c.stop < reached)
        connection.execute(delete(audit_slices).where(own, is_old))
        count = connection.execute(select(func.count()).where(own)).scalar_one() + 1
        lease = {"lease_until": now + LEASE_SECONDS}
        abandoned = select(audit_slices).where(own, audit_slices.c.lease_until < now).limit(1)
        if row := connection.execute(abandoned).first():
            this = audit_slices.c.start == row.start
            connection.execute(update(audit_slices).where(own, this).values(lease))
            return _slice(connection, run, range(row.start, row.stop), window, count)
        is_behind = run.state == "live" and run.end - reached > _MOST_BEHIND
        start = run.end - _MOST_BEHIND // 2 if is_behind else reached
        if (span := _span(connection, run, start, window)) is None:
            return None
        row_values = {"run_pk": run.pk, "start": span.start, "stop": span.stop, "claimed_at": now}
        connection.execute(audit_slices.insert().values(row_values | lease))
        found = _slice(connection, run, span, window, count)
    return found.model_copy(update={"skipped": start - reached})


def finish_slice(connection: Connection, run: RunRecord, start: int, is_evidence: bool) -> None:
    this = audit_slices.c.run_pk == run.pk, audit_slices.c.start == start
    connection.execute(update(audit_slices).where(*this).values(lease_until=None))
    if is_evidence:
        keep_places(connection, run.pk, range(start, start + SLICE_TOKENS))


def _span(connection: Connection, run: RunRecord, place: int, window: Window) -> range | None:
    chosen = arrivals.c.place >= place, window.meets(arrivals.c.first_at, arrivals.c.last_at)
    first = connection.scalar(select(func.min(arrivals.c.place)).where(_of(run), *chosen))
    if first is None or first >= run.end:
        return None
    return range(first, min(first + SLICE_TOKENS, run.end))


def _slice(connection: Connection, run: RunRecord, span: range, window: Window, n: int) -> Slice:
    """The nth test gets 1 / n(n + 1) of the false alarms, so any number of them share one rate."""

    def keys(*where: ColumnElement[bool]) -> list[tuple[str, int]]:
        query = select(arrivals.c.stream, arrivals.c.seq).where(_of(run), *where)
        return sorted((stream, seq) for stream, seq in connection.execute(query))

    in_window = window.meets(arrivals.c.first_at, arrivals.c.last_at)
    frames = keys(arrivals.c.place.between(span.start, span.stop - 1), in_window)
    streams = arrivals.c.stream.in_({stream for stream, _ in frames})
    before = keys(streams, arrivals.c.place.between(span.start - 2 * SLICE_TOKENS, span.start - 1))
    described = keys(streams, arrivals.c.describes == true(), arrivals.c.place < span.start)
    return Slice(
        start=span.start,
        stop=span.stop,
        frames=frames,
        earlier=sorted({*before, *described}),
        false_alarm_rate=FALSE_ALARMS_A_DAY / (n * (n + 1)),
    )


def _of(run: RunRecord) -> ColumnElement[bool]:
    return arrivals.c.run_pk == run.pk
