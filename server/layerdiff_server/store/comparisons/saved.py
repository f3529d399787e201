"""Reports that a client made and sent. Each stays as it was, for as long as its run does."""

import secrets
import time
import zlib
from dataclasses import dataclass

from sqlalchemy import delete, select, true

from layerdiff_core.models.api import ComparisonRequest, ReportKind
from layerdiff_core.models.report import Report
from layerdiff_server.errors import NotFoundError
from layerdiff_server.store.comparisons.headline import Headline
from layerdiff_server.store.db.schema import runs, saved_reports
from layerdiff_server.store.runs.runs import RunRecord, lock_run
from layerdiff_server.store.store import Store

_MOST_OF_A_RUN = 100  # a scheduled audit of a run that never ends would add them for ever


@dataclass(frozen=True)
class SavedReport:
    id: str
    request: ComparisonRequest
    data: bytes

    def report(self) -> Report:
        return Report.model_validate_json(zlib.decompress(self.data))


def save(
    store: Store,
    run: RunRecord,
    kind: ReportKind,
    report: Report,
    request: ComparisonRequest,
    setup: str | None,
) -> str:
    """Return the new report's id."""
    values = {
        "id": secrets.token_hex(6),
        "run_pk": run.pk,
        "setup": setup,
        "request": request.model_dump_json(),
        "verdict": report.verdict,
        "made_at": time.time(),
        "candidate_frames": run.frames,
        "headline": Headline.of(report, kind).model_dump_json(),
        "report": zlib.compress(report.model_dump_json().encode(), 1),
    }
    of_run = select(saved_reports.c.id).where(saved_reports.c.run_pk == run.pk)
    oldest = of_run.order_by(saved_reports.c.made_at.desc()).offset(_MOST_OF_A_RUN)
    with store.db.write() as connection:
        lock_run(connection, run)
        connection.execute(saved_reports.insert().values(values))
        connection.execute(delete(saved_reports).where(saved_reports.c.id.in_(oldest)))
    return str(values["id"])


def load(store: Store, report_id: str, project: str | None) -> SavedReport:
    """With a `project`, only a report on one of its runs is found."""
    query = select(saved_reports.c.request, saved_reports.c.report).join(runs)
    reach = true() if project is None else runs.c.project == project
    with store.db.read() as connection:
        row = connection.execute(query.where(saved_reports.c.id == report_id, reach)).first()
    if row is None:
        raise NotFoundError("There is no such report. It goes when its run is deleted.")
    return SavedReport(report_id, ComparisonRequest.model_validate_json(row.request), row.report)
