"""What audits have found in a run. Each finding is stored, and so announced, once."""

import hashlib
from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from layerdiff_core.models.api import AuditFinding
from layerdiff_server.store.db.schema import audit_findings
from layerdiff_server.store.store import Store

_MOST_FINDINGS = 400  # of one run, which leaves room for faults in every layer


def add_findings(
    store: Store, connection: Connection, run_pk: int, found: Sequence[AuditFinding]
) -> int:
    """Return how many are new."""
    known = set(map(_digest, findings_of(connection, run_pk)))
    room = _MOST_FINDINGS - len(known)
    rows = {
        _digest(each): {"found_at": each.found_at.timestamp(), "finding": each.model_dump_json()}
        for each in reversed(found)
        if _digest(each) not in known
    }
    values = [{"run_pk": run_pk, "digest": digest, **row} for digest, row in rows.items()]
    if not values or room <= 0:
        return 0
    insert = store.db.insert(audit_findings).on_conflict_do_nothing()
    return len(connection.execute(insert.returning(audit_findings.c.digest), values[-room:]).all())


def findings_of(connection: Connection, run_pk: int) -> list[AuditFinding]:
    """Oldest first."""
    query = select(audit_findings.c.finding).where(audit_findings.c.run_pk == run_pk)
    query = query.order_by(audit_findings.c.found_at, audit_findings.c.digest)
    return [AuditFinding.model_validate_json(text) for text in connection.scalars(query)]


def finding_count(store: Store) -> int:
    with store.db.read() as connection:
        return connection.execute(select(func.count()).select_from(audit_findings)).scalar_one()


def _digest(finding: AuditFinding) -> str:
    words = f"{finding.source} {finding.culprit.module}"
    return hashlib.sha256(words.encode(errors="replace")).hexdigest()[:32]
