"""One module's error, or the output's, across a project's runs."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response

from layerdiff_core.api import Run
from layerdiff_core.report import Precision
from layerdiff_server.dashboard.recent import Recent
from layerdiff_server.dashboard.views.answer import answer
from layerdiff_server.store.listing import list_runs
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
    for run in reversed(page.items):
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
            "modules": list(modules),
            "page": {"total": page.total, "limit": page.limit, "offset": page.offset},
        }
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
