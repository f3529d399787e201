"""Marking the frames that show a finding, so that retention leaves them."""

from collections.abc import Iterable

from sqlalchemy import ColumnElement, Connection, and_, func, select, true, update

from layerdiff_server.store.db.schema import arrivals

MOST_FRAMES = 64  # of one run, so that a run that keeps failing still takes bounded space


def keep_places(connection: Connection, run_pk: int, places: range) -> None:
    _keep(connection, run_pk, arrivals.c.place.between(places.start, places.stop - 1))


def keep_first(connection: Connection, run_pk: int) -> None:
    """Keep the first frame that has passes."""
    with_passes = arrivals.c.run_pk == run_pk, arrivals.c.first_step.is_not(None)
    first = select(func.min(arrivals.c.place)).where(*with_passes).correlate(None)
    _keep(connection, run_pk, arrivals.c.place == first.scalar_subquery())


def keep_steps(connection: Connection, run_pk: int, steps: Iterable[int]) -> None:
    """Keep the frames of every stream that hold these steps. Lock the run first."""
    for step in steps:
        _keep(connection, run_pk, and_(arrivals.c.first_step <= step, arrivals.c.last_step >= step))


def _keep(connection: Connection, run_pk: int, which: ColumnElement[bool]) -> None:
    of_run, is_kept = arrivals.c.run_pk == run_pk, arrivals.c.evidence == true()
    kept = connection.execute(select(func.count()).where(of_run, is_kept)).scalar_one()
    found = (
        select(arrivals.c.place).where(of_run, which, ~is_kept).order_by(arrivals.c.place.desc())
    )
    if places := connection.scalars(found.limit(max(MOST_FRAMES - kept, 0))).all():
        connection.execute(
            update(arrivals).where(of_run, arrivals.c.place.in_(places)).values(evidence=True)
        )
