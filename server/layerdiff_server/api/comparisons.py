"""Comparing two runs, and the list of regressions."""

from typing import Annotated, Any, Literal

from fastapi import Query, Response

from layerdiff_core import limits, render
from layerdiff_core.api import ComparisonJob, ComparisonRequest, Regressions
from layerdiff_core.frame import Name
from layerdiff_core.report import Report
from layerdiff_core.rules import Rules
from layerdiff_server.api.results import ModuleRules
from layerdiff_server.api.routing import api_router
from layerdiff_server.api.runs import Tags
from layerdiff_server.store.outcomes import StoredComparison
from layerdiff_server.store.regressions import list_regressions
from layerdiff_server.store.window import Window
from layerdiff_server.web.dependencies import During, Moment, Paging, Reader, parsed_options

router = api_router("comparisons")

Format = Literal["json", "markdown", "csv", "junit"]

_MEDIA_TYPES = {"markdown": "text/markdown", "csv": "text/csv", "junit": "application/xml"}
RENDERED: dict[int | str, dict[str, Any]] = {
    200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}
}


@router.get("/compare", response_model=Report, responses=RENDERED)
def compare(
    ctx: Reader,
    candidate: Name,
    window: During,
    baseline: Annotated[Name | None, Query(description="The default is the project's.")] = None,
    noise: Annotated[
        str | None,
        Query(max_length=limits.NAME_LENGTH, description="A known-good run. Empty for none."),
    ] = None,
    options: Annotated[str | None, Query(description="JSON, as in the settings.")] = None,
    format: Format = "json",
) -> Response:
    """The report, once it has seen every frame that arrived before this request."""
    pairing = ctx.pairing(baseline, candidate, noise, parsed_options(options), window)
    return rendered(ctx.comparer.wait(pairing), format)


@router.post("/comparisons", status_code=202)
def start_comparison(ctx: Reader, body: ComparisonRequest) -> ComparisonJob:
    """The same as a job. With a fresh result in the store it is done at once."""
    window = Window.between(body.since, body.until)
    pairing = ctx.pairing(body.baseline, body.candidate, body.noise, body.options, window)
    return ctx.comparer.request(pairing, retry_failed=True)


@router.get("/comparisons/{job}")
def get_comparison(ctx: Reader, job: str) -> ComparisonJob:
    return ctx.comparer.job(job, ctx.identity.project)


@router.get("/comparisons/{job}/report", response_model=Report, responses=RENDERED)
def get_comparison_report(ctx: Reader, job: str, format: Format = "json") -> Response:
    return rendered(ctx.comparer.job_result(job, ctx.identity.project), format)


@router.get("/regressions")
def get_regressions(
    ctx: Reader,
    page: Paging,
    tag: Tags,
    since: Annotated[Moment, Query(description="Runs started then or later.")] = None,
    until: Annotated[Moment, Query(description="Runs started before then.")] = None,
    module: ModuleRules = None,
) -> Regressions:
    """Runs that regress against the project's baseline, or that failed an audit or a check.

    An empty list is a pass only if `pending` and `inconclusive` are 0, and `passed` is not.
    """
    if ctx.services.on_demand:
        ctx.services.catch_up()
    return list_regressions(
        ctx.store,
        ctx.project,
        limit=page.limit,
        offset=page.offset,
        started=Window.between(since, until),
        tags=tag,
        module=Rules.parse(module) if module else None,
    )


def rendered(result: StoredComparison, format: Format) -> Response:
    if format == "json":
        return Response(result.report_json(), media_type="application/json")
    text = getattr(render, format)(result.report())
    return Response(text, media_type=_MEDIA_TYPES[format])
