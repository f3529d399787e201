"""What audits have found in a run. Each finding is stored, and so announced, once."""

import hashlib
import re
from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from layerdiff_core.api import AuditFinding
from layerdiff_server.store.schema import audit_findings
from layerdiff_server.store.store import Store

_MOST_FINDINGS = 100  # of one run


def add_findings(
    store: Store, connection: Connection, run_pk: int, found: Sequence[AuditFinding]
) -> int:
    """Return how many are new."""
    room = _MOST_FINDINGS - len(findings_of(connection, run_pk))
    rows = {
        _digest(each): {"found_at": each.found_at.timestamp(), "finding": each.model_dump_json()}
        for each in reversed(found)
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
    role = re.sub(r"(?<![^.])\d+(?![^.])", "*", finding.culprit.module)
    return hashlib.sha256(f"{finding.source} {role}".encode(errors="replace")).hexdigest()[:32]
