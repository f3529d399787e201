"""One module's error, or the output's, across a project's runs."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response

from layerdiff_core.api import Run
from layerdiff_core.report import Precision
from layerdiff_server.dashboard.recent import Recent
from layerdiff_server.dashboard.views.answer import answer
from layerdiff_server.store.listing import list_runs, project_tags
from layerdiff_server.store.outcomes import StoredComparison
from layerdiff_server.store.projects import read_project
from layerdiff_server.web.dependencies import Reader

router = APIRouter()

_RUNS = 60


@dataclass(slots=True)
class Error:
    median: float | None
    worst: float | None
    precision: Precision
    identical: bool
    nonfinite: bool


@dataclass
class Digest:
    """What history needs of a report, which is far larger."""

    errors: dict[str, Error]
    output: str | None
    kl: float | None
    findings: list[str]


@dataclass
class Point:
    run: Run
    error: Error | None = None
    kl: float | None = None
    findings: list[str] | None = None


@dataclass
class Story:
    """The latest regression. Numbers are places among the points."""

    first: int  # the first run with today's fault
    after: int | None  # the last run before it that did not have that fault
    unjudged: list[int]  # between those two, so the fault may have come with any of them
    finding: str | None
    fixed_by: int | None


_digests: Recent[Digest] = Recent(2 * _RUNS)


@router.get("/history")
def history(
    ctx: Reader,
    module: str | None = None,
    tag: Annotated[list[str] | None, Query(max_length=16)] = None,
    offset: Annotated[int, Query(ge=0, lt=1 << 31)] = 0,
) -> Response:
    """Oldest first. With no module, the error is that of each run's output."""
    with ctx.store.db.read() as connection:
        setup = read_project(connection, ctx.project).setup
    page = list_runs(ctx.store, ctx.project, limit=_RUNS, offset=offset, tags=tag or ())
    points, modules = [], dict[str, Error]()
    for run in (run for run in reversed(page.items) if not run.is_aside):
        stored = ctx.comparer.stored(ctx.pairing(None, run.id)) if run.verdict else None
        if stored is None:
            points.append(Point(run))
            continue
        digest = _digests.get(stored.stamp, partial(_digest, stored))
        wanted = digest.output if module is None else module
        error = None if wanted is None else digest.errors.get(wanted)
        points.append(Point(run, error, digest.kl, digest.findings))
        modules.update(digest.errors)
    return answer(
        {
            "baseline": setup.baseline.ref if setup else None,
            "points": points,
            "story": _story(points, setup.baseline.started_at) if setup else None,
            "tags": project_tags(ctx.store, ctx.project),
            "modules": list(modules),
            "page": {"total": page.total, "limit": page.limit, "offset": page.offset},
        }
    )


def _story(points: list[Point], baseline_start: float) -> Story | None:
    """A run from before the baseline only lacks later changes, so it broke nothing."""
    later = [
        n for n, p in enumerate(points) if p.run.started_at.timestamp() >= baseline_start - 1e-3
    ]
    passes = ("identical", "within_noise")
    judged = [
        n for n in later if (r := points[n].run).regresses or r.is_baseline or r.verdict in passes
    ]
    if not (bad := [n for n in judged if points[n].run.regresses]):
        return None
    first, faults = bad[-1], points[bad[-1]].findings or []
    before = [n for n in judged if n < first]
    while before and (point := points[before[-1]]).run.regresses:
        shared = [fault for fault in faults if fault in (point.findings or ())]
        if faults and not shared:
            break
        first, faults = before.pop(), shared
    after = before[-1] if before else None
    return Story(
        first=first,
        after=after,
        unjudged=[n for n in later if after is not None and after < n < first],
        finding=next(iter(faults), None),
        fixed_by=next((n for n in judged if n > bad[-1]), None),
    )


def _digest(stored: StoredComparison) -> Digest:
    report = stored.report()
    errors = {
        layer.module: Error(
            median=layer.rel_l2 if layer.median_row_rel_l2 is None else layer.median_row_rel_l2,
            worst=layer.worst_row_rel_l2,
            precision=layer.precision.get("rel_l2", "estimate"),
            identical=layer.identical,
            nonfinite=layer.nonfinite_rows > 0,
        )
        for layer in report.layers
    }
    return Digest(
        errors=errors,
        output=report.output.module if report.output else next(reversed(errors), None),
        kl=report.output.kl_mean if report.output else None,
        findings=[finding.title for finding in report.findings],
    )
