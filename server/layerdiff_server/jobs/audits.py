"""Turning an audit's culprits into a run's findings."""

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any, Literal

from sqlalchemy import Connection, delete, select

from layerdiff_core.api import AuditFinding
from layerdiff_core.report import Culprit
from layerdiff_server.jobs.announcer import announce
from layerdiff_server.store.findings import add_findings
from layerdiff_server.store.runs import RunRecord
from layerdiff_server.store.schema import announcements, projects
from layerdiff_server.store.store import Store


def note_findings(
    store: Store,
    connection: Connection,
    run: RunRecord,
    source: Literal["copies", "reference"],
    culprits: Sequence[Culprit],
    **evidence: Any,
) -> bool:
    """Say whether any is new. If so, the run is announced again."""
    now = datetime.now(timezone.utc)
    found = [AuditFinding(source=source, found_at=now, culprit=c, **evidence) for c in culprits]
    if not add_findings(store, connection, run.pk, found):
        return False
    if connection.scalar(select(projects.c.webhook).where(projects.c.name == run.project)):
        connection.execute(delete(announcements).where(announcements.c.run_pk == run.pk))
        announce(store, connection, [run.pk])
    return True
