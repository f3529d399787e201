"""A project's runs, each with its verdict against the baseline."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from sqlalchemy import ColumnElement, Connection, Join, Row, and_, exists, false, func, or_, select

from layerdiff_analysis import ANALYSIS_VERSION
from layerdiff_core.models.api import Page, Run
from layerdiff_core.models.report import Verdict
from layerdiff_core.models.tags import ASIDE_TAG
from layerdiff_core.models.verdict import Reason, decide
from layerdiff_server.errors import NotFoundError
from layerdiff_server.store.comparisons.headline import Headline
from layerdiff_server.store.db import schema
from layerdiff_server.store.db.schema import comparisons, reports, runs
from layerdiff_server.store.runs.projects import Setup, read_project
from layerdiff_server.store.runs.runs import NEWEST_FIRST, RunRecord
from layerdiff_server.store.store import Store


@dataclass(frozen=True)
class Standing:
    """SQL for how runs stand against their project's baseline."""

    setup: Setup | None

    @property
    def runs_with_comparisons(self) -> Join:
        key = self.setup.key if self.setup else ""
        matches = and_(comparisons.c.setup == key, comparisons.c.candidate_pk == runs.c.pk)
        return runs.outerjoin(comparisons, matches)

    @property
    def is_baseline(self) -> ColumnElement[bool]:
        return runs.c.pk == (self.setup.baseline.pk if self.setup else 0)

    @property
    def is_exempt(self) -> ColumnElement[bool]:
        """Whether the run is not judged against the baseline."""
        return or_(self.is_baseline, has_tag(ASIDE_TAG))

    @property
    def regresses(self) -> ColumnElement[bool]:
        """Against the baseline, by an audit, or by an in-process check."""
        verdict = func.coalesce(comparisons.c.verdict, "")
        audited = runs.c.pk.in_(select(schema.audit_findings.c.run_pk))
        compared = and_(verdict == "regression", ~self.is_exempt)
        return or_(runs.c.failed_checks > 0, audited, compared)

    def has(self, verdict: Verdict) -> ColumnElement[bool]:
        if verdict == "regression":
            return self.regresses
        compared = and_(comparisons.c.verdict == verdict, ~self.is_exempt)
        # A run that failed a check is no pass, but its comparison can still be inconclusive.
        return compared if verdict == "inconclusive" else and_(compared, ~self.regresses)

    @property
    def pending(self) -> ColumnElement[bool]:
        """Read from the frame counts, not from the queue, so it is right before any job exists."""
        if self.setup is None:
            return false()
        stale = or_(
            comparisons.c.verdict.is_(None),
            comparisons.c.analysis_version != ANALYSIS_VERSION,
            comparisons.c.candidate_frames < runs.c.frames,
            comparisons.c.setup_frames < self.setup.frames,
        )
        return and_(~self.is_exempt, stale)


def list_runs(
    store: Store,
    project: str,
    *,
    limit: int = 100,
    offset: int = 0,
    tags: Sequence[str] = (),
    name: str | None = None,
    search: str | None = None,
    verdict: Verdict | None = None,
) -> Page[Run]:
    """Newest first."""
    where = [runs.c.project == project, *map(has_tag, tags)]
    if name is not None:
        where.append(runs.c.name == name)
    if search and search.strip():
        where.append(_mentions(search.strip()))
    with store.db.read() as connection:
        standing = Standing(read_project(connection, project).setup)
        counted = select(func.count()).select_from(runs)
        if verdict:
            where.append(standing.has(verdict))
            counted = counted.select_from(standing.runs_with_comparisons)
        total = connection.execute(counted.where(*where)).scalar_one()
        items = _described(connection, standing, where, limit, offset)
    return Page[Run](items=items, total=total, limit=limit, offset=offset)


def describe_run(store: Store, run: RunRecord) -> Run:
    with store.db.read() as connection:
        standing = Standing(read_project(connection, run.project).setup)
        for described in _described(connection, standing, [runs.c.pk == run.pk], 1, 0):
            return described
    raise NotFoundError(f'Run "{run.name}" has just been deleted.')


def has_tag(tag: str) -> ColumnElement[bool]:
    return runs.c.pk.in_(select(schema.tags.c.run_pk).where(schema.tags.c.tag == tag))


def tags_by_run(connection: Connection, pks: Sequence[int]) -> dict[int, list[str]]:
    found = defaultdict(list)
    for pk, tag in sorted(
        connection.execute(select(schema.tags).where(schema.tags.c.run_pk.in_(pks)))
    ):
        found[pk].append(tag)
    return found


def project_tags(store: Store, project: str) -> list[str]:
    query = select(schema.tags.c.tag).join(runs).where(runs.c.project == project).distinct()
    with store.db.read() as connection:
        return sorted(connection.scalars(query))


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def _mentions(text: str) -> ColumnElement[bool]:
    pattern = _in_any_case(text)
    tagged = select(schema.tags.c.run_pk).where(schema.tags.c.tag.regexp_match(pattern))
    return or_(
        runs.c.name.regexp_match(pattern),
        runs.c.model.regexp_match(pattern),
        runs.c.git.regexp_match(f'"branch":"[^"]*{pattern}'),
        runs.c.git.regexp_match(f'"commit":"{pattern}') if len(text) >= 7 else false(),
        runs.c.id.startswith(text, autoescape=True) if len(text) >= 8 else false(),
        runs.c.pk.in_(tagged),
    )


def _in_any_case(text: str) -> str:
    """A pattern for both databases. SQLite, and Postgres in the C locale, fold only ASCII."""

    def spellings(letter: str) -> str:
        cases = (letter, letter.lower(), letter.upper())
        forms = {unicodedata.normalize(form, c) for c in cases for form in ("NFC", "NFD")}
        return f"(?:{'|'.join(map(re.escape, sorted(forms)))})"

    return "".join(map(spellings, unicodedata.normalize("NFC", text)))


def _described(
    connection: Connection,
    standing: Standing,
    where: Sequence[ColumnElement[bool]],
    limit: int,
    offset: int,
) -> list[Run]:
    headline = select(reports.c.headline).where(reports.c.comparison_pk == comparisons.c.pk)
    query = select(
        runs,
        comparisons.c.verdict,
        comparisons.c.error,
        headline.scalar_subquery().label("headline"),
        standing.pending.label("pending"),
        standing.is_baseline.label("is_baseline"),
        standing.regresses.label("regresses"),
        exists().where(schema.projects.c.noise_pk == runs.c.pk).label("is_noise"),
    ).select_from(standing.runs_with_comparisons)
    query = query.where(*where).order_by(*NEWEST_FIRST).limit(limit).offset(offset)
    rows = connection.execute(query).all()
    tags = tags_by_run(connection, [row.pk for row in rows])
    return [_run(row, tags[row.pk]) for row in rows]


def _run(row: Row[Any], tags: list[str]) -> Run:
    is_judged = not (row.is_baseline or ASIDE_TAG in tags)
    headline = Headline.read(row.headline, row.error) if is_judged else Headline.read(None)
    return Run.model_validate(
        {
            **row._mapping,
            "tags": tags,
            "started_at": moment(row.started_at),
            "updated_at": moment(row.updated_at),
            "state": RunRecord.of(row).state,
            "git": RunRecord.of(row).git_state,
            "trimmed": row.trimmed > 0,
            "nonfinite": json.loads(row.nonfinite or "[]"),
            "is_aside": ASIDE_TAG in tags,
            "verdict": row.verdict if is_judged else None,
            "standing": _standing(row.verdict if is_judged else None, row.regresses),
            "summary": headline.summary,
            "failed_gates": headline.failed_gates,
        }
    )


def _standing(verdict: Verdict | None, regresses: bool) -> Verdict | None:
    """An audit's finding or a failed check is a fault, whatever the comparison says."""
    return decide([Reason(kind="fault", code="regresses")]) if regresses else verdict
