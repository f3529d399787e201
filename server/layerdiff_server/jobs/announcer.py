"""Calling a project's webhook when a run first regresses. Delivery is at least once."""

from collections.abc import Sequence

import httpx
from sqlalchemy import Connection, delete, select, update

from layerdiff_server.errors import NotFoundError
from layerdiff_server.jobs.loop import log
from layerdiff_server.store.comparisons.queue import Pairing
from layerdiff_server.store.comparisons.regressions import list_regressions
from layerdiff_server.store.db.schema import announcements, projects
from layerdiff_server.store.runs.projects import get_project
from layerdiff_server.store.runs.runs import RunRecord, run_by_pk
from layerdiff_server.store.store import Store

_ATTEMPTS = 12  # with pauses that double from 2 s: a little over an hour in all
_TIMEOUT_SECONDS = 10
_LEASE_SECONDS = 60


def announce(store: Store, connection: Connection, run_pks: Sequence[int]) -> None:
    if run_pks:
        rows = [{"run_pk": pk, "due_at": 0, "attempts": 0} for pk in run_pks]
        connection.execute(store.db.insert(announcements).on_conflict_do_nothing(), rows)


def announce_if_standing(store: Store, connection: Connection, pairing: Pairing) -> None:
    """Only a regression against the project's own baseline and settings is news."""
    hooked = select(projects.c.name).where(
        projects.c.name == pairing.candidate.project,
        projects.c.setup == pairing.key,
        projects.c.webhook.is_not(None),
    )
    if connection.execute(hooked).first():
        announce(store, connection, [pairing.candidate.pk])


def deliver_next(store: Store) -> bool:
    """Try one announcement that is due, and say whether there was one."""
    if (claimed := _claim(store)) is None:
        return False
    run, attempts = claimed
    url = get_project(store, run.project).webhook
    regressions = list_regressions(store, run.project, run_pk=run.pk)
    this_run = announcements.c.run_pk == run.pk
    if url is None or not regressions.items:
        with store.db.write() as connection:  # no longer news, but it may be again
            connection.execute(delete(announcements).where(this_run))
        return True
    item, baseline = regressions.items[0], regressions.baseline
    body = {
        "format": 1,
        "event": "regression",
        "text": _chat_text(f'layerdiff: run "{item.run}" in "{item.project}": {item.summary}'),
        "baseline": baseline and baseline.model_dump(mode="json"),
        "regression": item.model_dump(mode="json"),
    }
    if problem := _post(url, body):
        log.warning("The webhook of project %r failed (try %d): %s", run.project, attempts, problem)
    again = problem and attempts < _ATTEMPTS
    with store.db.write() as connection:
        due_at = store.db.now() + 2**attempts if again else None
        connection.execute(update(announcements).where(this_run).values(due_at=due_at))
    return True


def _claim(store: Store) -> tuple[RunRecord, int] | None:
    due = select(announcements).where(announcements.c.due_at <= store.db.now()).limit(1)
    with store.db.read() as connection:
        if connection.execute(due).first() is None:
            return None
    with store.db.write() as connection:
        if (row := connection.execute(due.with_for_update(skip_locked=True)).first()) is None:
            return None
        connection.execute(
            update(announcements)
            .where(announcements.c.run_pk == row.run_pk)
            .values(due_at=store.db.now() + _LEASE_SECONDS, attempts=row.attempts + 1)
        )
        try:
            return run_by_pk(connection, row.run_pk), row.attempts + 1
        except NotFoundError:
            return None


def _chat_text(text: str) -> str:
    """Chat tools post this key as it is, and would read a run named <!channel> as a mention."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _post(url: str, body: object) -> str | None:
    """What went wrong, if anything. The address stays out of it: it is usually a secret."""
    try:
        with httpx.stream("POST", url, json=body, timeout=_TIMEOUT_SECONDS) as response:
            return None if response.is_success else f"status {response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        return type(error).__name__
