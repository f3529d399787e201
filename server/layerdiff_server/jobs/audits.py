"""Turns an audit's faults into a run's findings, and joins those to its later audits."""

from datetime import datetime, timezone
from typing import Any, Literal

from sqlalchemy import Connection, delete, select

from layerdiff_core.models.api import AuditFinding, SliceResult
from layerdiff_core.models.report import Culprit, Report
from layerdiff_server.jobs.announcer import announce
from layerdiff_server.store.comparisons.findings import add_findings, findings_of
from layerdiff_server.store.comparisons.queue import Pairing
from layerdiff_server.store.comparisons.slice_results import results_in
from layerdiff_server.store.db.schema import announcements, projects
from layerdiff_server.store.runs.runs import RunRecord, lock_run
from layerdiff_server.store.store import Store


def note_findings(
    store: Store,
    connection: Connection,
    run: RunRecord,
    source: Literal["copies", "reference"],
    judged: Report | SliceResult,
    **evidence: Any,
) -> bool:
    """Say whether any is new. If so, the run is announced again."""
    culprits = judged.culprits or [
        Culprit(module="", first_position=None, explanation=reason.message, signs=[reason.code])
        for reason in judged.reasons
        # A gate can be changed, so it is judged anew each time.
        if reason.kind == "fault" and reason.code != "gate_failed"
    ]
    now = datetime.now(timezone.utc)
    found = [AuditFinding(source=source, found_at=now, culprit=c, **evidence) for c in culprits]
    if not add_findings(store, connection, run.pk, found):
        return False
    if connection.scalar(select(projects.c.webhook).where(projects.c.name == run.project)):
        connection.execute(delete(announcements).where(announcements.c.run_pk == run.pk))
        announce(store, connection, [run.pk])
    return True


def with_stored(connection: Connection, pairing: Pairing, report: Report) -> Report:
    """The audit of the copies, with what references and earlier audits have found."""
    # Imported here so that commands that compare nothing start sooner.
    from layerdiff_analysis.verdict.reference import with_reference

    run = pairing.candidate
    lock_run(connection, run)  # a slice that ends meanwhile then outdates the stored report
    # A finding does not say in which hours it recurred, so it counts only for the whole run.
    findings = [] if pairing.window else findings_of(connection, run.pk)
    results = results_in(connection, run.pk, pairing.window)
    return with_reference(report, results, findings, pairing.options.gates)
