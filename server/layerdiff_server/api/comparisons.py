"""Comparing two runs, and the list of regressions."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import Depends, Query, Response

from layerdiff_core import render
from layerdiff_core.config.rules import Rules
from layerdiff_core.format import limits
from layerdiff_core.format.frame import Name
from layerdiff_core.models.api import ComparisonJob, ComparisonRequest, Regressions
from layerdiff_core.models.report import Report
from layerdiff_server.api.routing import api_router
from layerdiff_server.api.web.dependencies import (
    During,
    ModuleRules,
    Moment,
    Paging,
    Reader,
    Tags,
    WithPrompts,
    parsed_options,
)
from layerdiff_server.store.comparisons.regressions import list_regressions
from layerdiff_server.store.runs.window import Window

router = api_router("comparisons")

Format = Literal["json", "markdown", "csv", "junit"]

_MEDIA_TYPES = {"markdown": "text/markdown", "csv": "text/csv", "junit": "application/xml"}
RENDERED: dict[int | str, dict[str, Any]] = {
    200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}
}


def _rendering(
    ctx: Reader, with_prompts: WithPrompts, format: Format = "json"
) -> Callable[[Report], Response]:
    def rendered(report: Report) -> Response:
        if format == "json":
            return Response(ctx.visible(report).model_dump_json(), media_type="application/json")
        text = getattr(render, format)(report, with_prompts=with_prompts)
        return Response(text, media_type=_MEDIA_TYPES[format])

    return rendered


Rendering = Annotated[Callable[[Report], Response], Depends(_rendering)]


@router.get("/compare", response_model=Report, responses=RENDERED)
def compare(
    ctx: Reader,
    candidate: Name,
    window: During,
    rendered: Rendering,
    baseline: Annotated[Name | None, Query(description="The default is the project's.")] = None,
    noise: Annotated[
        str | None,
        Query(max_length=limits.NAME_LENGTH, description="A known-good run. Empty for none."),
    ] = None,
    options: Annotated[str | None, Query(description="JSON, as in the settings.")] = None,
) -> Response:
    """The report, once it has seen every frame that arrived before this request."""
    pairing = ctx.pairing(baseline, candidate, noise, parsed_options(options), window)
    return rendered(ctx.comparer.wait(pairing).report())


@router.post("/comparisons", status_code=202)
def start_comparison(ctx: Reader, body: ComparisonRequest) -> ComparisonJob:
    """The same as a job. With a fresh result in the store it is done at once."""
    return ctx.request(ctx.requested(body), retry_failed=True)


@router.get("/comparisons/{job}")
def get_comparison(ctx: Reader, job: str) -> ComparisonJob:
    return ctx.comparer.job(job, ctx.identity.project)


@router.get("/comparisons/{job}/report", response_model=Report, responses=RENDERED)
def get_comparison_report(ctx: Reader, job: str, rendered: Rendering) -> Response:
    return rendered(ctx.comparer.job_result(job, ctx.identity.project).report())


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
