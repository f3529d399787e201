"""The runs that regress against their project's baseline, or failed an audit or a check."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Text, and_, case, func, or_, select

from layerdiff_core.config.rules import Rules
from layerdiff_core.models.api import AuditFinding, FailedCheck, Regression, Regressions
from layerdiff_core.models.verdict import PASSES
from layerdiff_server.store.comparisons.findings import findings_of
from layerdiff_server.store.comparisons.headline import Headline
from layerdiff_server.store.db.schema import (
    audit_findings,
    comparisons,
    culprits,
    failed_checks,
    reports,
    runs,
)
from layerdiff_server.store.runs.listing import Standing, has_tag, moment, tags_by_run
from layerdiff_server.store.runs.projects import read_project
from layerdiff_server.store.runs.runs import NEWEST_FIRST
from layerdiff_server.store.runs.window import ALWAYS, Window
from layerdiff_server.store.store import Store

_FAILURES_SHOWN = 100


def list_regressions(
    store: Store,
    project: str,
    *,
    limit: int = 100,
    offset: int = 0,
    started: Window = ALWAYS,
    tags: Sequence[str] = (),
    module: Rules | None = None,
    run_pk: int | None = None,
) -> Regressions:
    where = [runs.c.project == project, *map(has_tag, tags)]
    where.append(started.holds(runs.c.started_at, runs.c.started_at))
    if run_pk is not None:
        where.append(runs.c.pk == run_pk)
    with store.db.read() as connection:
        setup = read_project(connection, project).setup
        standing = Standing(setup)
        listed = standing.regresses
        if module is not None:
            listed = and_(listed, _blames(store, connection, project, module))
        # Counts come first: a run that stops being pending in between is then in one or both.
        counts = _counts(connection, standing, where, listed)
        query = (
            select(runs, comparisons.c.pk.label("comparison_pk"), standing.pending.label("pending"))
            .select_from(standing.runs_with_comparisons)
            .where(*where, listed)
        )
        rows = connection.execute(query.order_by(*NEWEST_FIRST).limit(limit).offset(offset)).all()
        items = _items(connection, rows)
    counts["total"] = max(counts["total"], offset + len(items) if items else 0)
    baseline = setup.baseline.ref if setup else None
    return Regressions(items=items, limit=limit, offset=offset, baseline=baseline, **counts)


def _counts(
    connection: Connection,
    standing: Standing,
    where: Sequence[ColumnElement[bool]],
    listed: ColumnElement[bool],
) -> dict[str, int]:
    settled = and_(~standing.is_exempt, ~standing.pending, ~standing.regresses)
    passed = func.coalesce(comparisons.c.verdict, "").in_(PASSES)
    conditions = {
        "total": listed,
        "pending": standing.pending,
        "inconclusive": and_(settled, ~passed),
        "passed": and_(settled, passed),
    }
    query = select(*(func.count(case((condition, 1))) for condition in conditions.values()))
    counts = connection.execute(query.select_from(standing.runs_with_comparisons).where(*where))
    return dict(zip(conditions, counts.one(), strict=True))


def _blames(
    store: Store, connection: Connection, project: str, rules: Rules
) -> ColumnElement[bool]:
    """Rules run in Python, over the few distinct modules that were ever blamed."""
    of_project = select(runs.c.pk).where(runs.c.project == project)
    compared = select(comparisons.c.pk).where(comparisons.c.candidate_pk.in_(of_project))
    pair = culprits.c.module + "\n" + culprits.c.cls
    blamed = select(pair, culprits.c.module, culprits.c.cls)
    blamed = blamed.where(culprits.c.comparison_pk.in_(compared))
    failed = select(failed_checks.c.module).where(failed_checks.c.run_pk.in_(of_project))
    pairs = [row[0] for row in connection.execute(blamed.distinct()) if rules.matches(*row[1:])]
    names = [name for name in connection.scalars(failed.distinct()) if rules.matches(name, "")]
    is_blamed = store.db.among(pair, pairs)
    has_failed = store.db.among(failed_checks.c.module, names)
    found = select(audit_findings.c.run_pk, audit_findings.c.finding)
    rows = connection.execute(found.where(audit_findings.c.run_pk.in_(of_project)))
    named = ((pk, AuditFinding.model_validate_json(text).culprit) for pk, text in rows)
    audited = [str(pk) for pk, culprit in named if rules.matches(culprit.module, culprit.cls)]
    return or_(
        store.db.among(runs.c.pk.cast(Text), audited),
        comparisons.c.pk.in_(select(culprits.c.comparison_pk).where(is_blamed)),
        runs.c.pk.in_(select(failed_checks.c.run_pk).where(has_failed)),
    )


def _items(connection: Connection, rows: Sequence[Row[Any]]) -> list[Regression]:
    tags = tags_by_run(connection, [row.pk for row in rows])
    query = select(reports.c.comparison_pk, reports.c.headline).join(comparisons)
    query = query.where(
        comparisons.c.pk.in_([row.comparison_pk for row in rows if row.comparison_pk]),
        comparisons.c.verdict == "regression",
    )
    headlines = {pk: Headline.read(text) for pk, text in connection.execute(query)}
    items = []
    for row in rows:
        headline = headlines.get(row.comparison_pk, Headline.read(None))
        checks = f" Calls that failed an in-process check: {row.failed_checks}."
        found = findings_of(connection, row.pk)
        named = {culprit.module for culprit in headline.culprits}
        audited = {f.culprit.module: f.culprit for f in found if f.culprit.module not in named}
        if found:
            modules = ", ".join(
                dict.fromkeys(f.culprit.module or "the root" for f in found[::-1][:3])
            )
            headline.summary += f" An audit found a fault in {modules}."
        items.append(
            Regression(
                run=row.name,
                run_id=row.id,
                project=row.project,
                tags=tags[row.pk],
                started_at=moment(row.started_at),
                summary=(headline.summary + (checks if row.failed_checks else "")).strip(),
                culprits=[*headline.culprits, *audited.values()],
                audit_findings=found,
                failed_checks=_failures(connection, row.pk) if row.failed_checks else [],
                pending=row.pending,
            )
        )
    return items


def _failures(connection: Connection, run_pk: int) -> list[FailedCheck]:
    named = (failed_checks.c.check_name.label("check"), failed_checks.c.module, failed_checks.c.op)
    query = select(*named, failed_checks.c.message).where(failed_checks.c.run_pk == run_pk)
    rows = connection.execute(query.order_by(*named).limit(_FAILURES_SHOWN)).mappings()
    return [FailedCheck.model_validate(row) for row in rows]
