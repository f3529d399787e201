"""One list of a project's reports: those that the server computed, and those that clients saved."""

from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlencode

from sqlalchemy import Connection, Row, Select, exists, func, or_, select

from layerdiff_core.models.api import ComparisonRequest, Page, ReportEntry
from layerdiff_core.models.gates import Gates
from layerdiff_server.store.comparisons.headline import Headline
from layerdiff_server.store.comparisons.queue import Pairing, pairing_of
from layerdiff_server.store.db.schema import comparisons, projects, reports, runs, saved_reports
from layerdiff_server.store.runs.listing import moment
from layerdiff_server.store.runs.projects import Setup, read_project
from layerdiff_server.store.runs.runs import RunRecord, run_by_pk
from layerdiff_server.store.store import Store


def saved_address(report_id: str, project: str) -> str:
    return f"compare?{urlencode({**project_query(project), 'report': report_id})}"


def project_query(project: str) -> dict[str, str]:
    return {} if project == "default" else {"project": project}


def list_reports(
    store: Store,
    project: str,
    address_of: Callable[[Pairing], str],
    *,
    limit: int,
    offset: int,
    run: RunRecord | None = None,
    standing: bool = True,
    across_projects: bool = False,
) -> Page[ReportEntry]:
    """Newest first. `standing` keeps each run's comparison with the project's baseline."""
    in_project = select(runs.c.pk).where(runs.c.project == project)
    computed = _computed().where(comparisons.c.candidate_pk.in_(in_project))
    saved = select(*(c for c in saved_reports.c if c.name != "report"))
    saved = saved.where(saved_reports.c.run_pk.in_(in_project))
    if not across_projects:
        computed = computed.where(comparisons.c.baseline_pk.in_(in_project))
    if not standing:
        setups = select(projects.c.setup).where(projects.c.setup.is_not(None))
        computed = computed.where(comparisons.c.setup.not_in(setups))
    if run is not None:
        sides = comparisons.c.candidate_pk, comparisons.c.baseline_pk
        computed = computed.where(or_(*(side == run.pk for side in sides)))
        saved = saved.where(saved_reports.c.run_pk == run.pk)
    with store.db.read() as connection:
        total, rows = 0, list[Row[Any]]()
        for query in (computed, saved):
            total += connection.scalar(select(func.count()).select_from(query.subquery())) or 0
            newest = query.order_by(query.selected_columns.made_at.desc())
            rows += connection.execute(newest.limit(offset + limit))
        rows = sorted(rows, key=lambda row: -row.made_at)[offset : offset + limit]
        gates = read_project(connection, project).options.gates
        pairings = [pairing_of(connection, row) if "pk" in row._fields else None for row in rows]
        saved_entries = [_saved_entry(connection, row) for row in rows if "id" in row._fields]
    items = saved_entries + [
        _computed_entry(row, pairing, address_of(pairing), gates)
        for row, pairing in zip(rows, pairings, strict=True)
        if pairing
    ]
    items.sort(key=lambda entry: entry.made_at, reverse=True)
    return Page[ReportEntry](items=items, total=total, limit=limit, offset=offset)


def standing_headlines(store: Store, setup: Setup, run_ids: Sequence[str]) -> dict[str, Headline]:
    """Of these runs' comparisons under the setup, by run id."""
    query = select(runs.c.id, reports.c.headline).select_from(reports.join(comparisons))
    query = query.join(runs, runs.c.pk == comparisons.c.candidate_pk)
    query = query.where(comparisons.c.setup == setup.key, runs.c.id.in_(run_ids))
    with store.db.read() as connection:
        return {run_id: Headline.read(text) for run_id, text in connection.execute(query)}


def _computed() -> Select[Any]:
    """Finished comparisons, without those that a saved report already tells."""
    is_saved = exists().where(
        saved_reports.c.run_pk == comparisons.c.candidate_pk,
        saved_reports.c.setup == comparisons.c.setup,
        saved_reports.c.candidate_frames >= comparisons.c.candidate_frames,
        (saved_reports.c.verdict == "regression") | (comparisons.c.verdict != "regression"),
    )
    query = select(comparisons, comparisons.c.computed_at.label("made_at"), reports.c.headline)
    return query.outerjoin(reports).where(comparisons.c.verdict.is_not(None), ~is_saved)


def _computed_entry(
    row: Row[Any], pairing: Pairing, address: str, project_gates: Gates
) -> ReportEntry:
    headline, is_audit = Headline.read(row.headline, row.error), bool(pairing.options.audit)
    own_gates = pairing.options.gates
    return ReportEntry(
        **headline.model_dump(include={"summary", "findings", "failed_gates"}),
        kind="audit" if is_audit else headline.kind,
        verdict=row.verdict,
        baseline=None if is_audit else pairing.baseline.ref,
        candidate=pairing.candidate.ref,
        made_at=moment(row.made_at),
        since=row.since and moment(row.since),
        until=row.until and moment(row.until),
        outdated=not pairing.is_answered_by(row) or own_gates.over(project_gates) != own_gates,
        address=address,
    )


def _saved_entry(connection: Connection, row: Row[Any]) -> ReportEntry:
    run = run_by_pk(connection, row.run_pk)
    request = ComparisonRequest.model_validate_json(row.request)
    shown = {"kind", "summary", "findings", "failed_gates", "baseline"}
    return ReportEntry(
        **Headline.read(row.headline).model_dump(include=shown),
        verdict=row.verdict,
        candidate=run.ref,
        made_at=moment(row.made_at),
        since=request.since,
        until=request.until,
        outdated=row.candidate_frames < run.frames,
        address=saved_address(row.id, run.project),
    )
