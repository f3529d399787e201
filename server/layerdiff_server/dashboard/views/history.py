"""One module's error, or the output's, across a project's runs."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response

from layerdiff_core.models.api import Run
from layerdiff_core.models.report import Precision
from layerdiff_core.render.numbers import precision_of
from layerdiff_server.api.web.dependencies import Reader
from layerdiff_server.dashboard.recent import Recent
from layerdiff_server.dashboard.stories import in_commit_order, stories
from layerdiff_server.dashboard.views.answer import answer
from layerdiff_server.store.comparisons.catalog import standing_headlines
from layerdiff_server.store.comparisons.outcomes import StoredComparison
from layerdiff_server.store.runs.listing import describe_run, list_runs, project_tags
from layerdiff_server.store.runs.projects import get_project

router = APIRouter()

_PAGE = 60
_MOST_RUNS = 1000  # the newest; older ones are not read


@dataclass(slots=True)
class Error:
    median: float | None
    worst: float | None
    precision: Precision
    identical: bool
    nonfinite: bool


@dataclass
class Digest:
    """The numbers that the chart needs of a report, which is far larger."""

    errors: dict[str, Error]
    output: str | None
    kl: float | None
    kl_precision: Precision


@dataclass
class Point:
    run: Run
    series: str
    findings: list[str]
    error: Error | None = None
    kl: float | None = None
    kl_precision: Precision = "bound"


_digests: Recent[Digest] = Recent(2 * _PAGE)


@router.get("/history")
def history(
    ctx: Reader,
    module: str | None = None,
    tag: Annotated[list[str] | None, Query(max_length=16)] = None,
    offset: Annotated[int, Query(ge=0, lt=1 << 31)] = 0,
) -> Response:
    """A page of runs, oldest commit first. With no module, the error is that of their output."""
    setup = get_project(ctx.store, ctx.project).setup
    runs = list_runs(ctx.store, ctx.project, limit=_MOST_RUNS, tags=tag or ()).items
    runs = [run for run in runs if not (run.is_aside or run.is_baseline)]
    if setup:  # it marks where History starts, even if the filters leave it out
        runs.append(describe_run(ctx.store, setup.baseline))
    headlines = standing_headlines(ctx.store, setup, [run.id for run in runs]) if setup else {}
    entries = in_commit_order(runs, headlines)
    points, modules = [], dict[str, Error]()
    for entry in entries[::-1][offset : offset + _PAGE][::-1]:
        run = entry.run
        points.append(point := Point(run, entry.series, entry.headline.findings))
        if stored := ctx.comparer.stored(ctx.pairing(None, run.id)) if run.verdict else None:
            digest = _digests.get(stored.stamp, partial(_digest, stored))
            wanted = digest.output if module is None else module
            point.error = None if wanted is None else digest.errors.get(wanted)
            point.kl, point.kl_precision = digest.kl, digest.kl_precision
            modules.update(digest.errors)
    return answer(
        {
            "baseline": setup.baseline.ref if setup else None,
            "points": points,
            "stories": stories(entries),
            "has_series": len({entry.series for entry in entries if entry.run.verdict}) > 1,
            "tags": project_tags(ctx.store, ctx.project),
            "modules": list(modules),
            "page": {"total": len(entries), "limit": _PAGE, "offset": offset},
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
        kl_precision=precision_of("kl_mean", report.output.precision if report.output else {}),
    )
