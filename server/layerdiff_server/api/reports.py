"""Every kind of report: listing them, saving those that clients make, and linking to them."""

from functools import partial
from typing import Annotated
from urllib.parse import urlencode

import anyio
from fastapi import Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from layerdiff_core.format.frame import Name
from layerdiff_core.models.api import ComparisonRequest, Link, Page, ReportEntry, ReportToSave
from layerdiff_core.models.report import Report
from layerdiff_core.models.verdict import decide
from layerdiff_server.api.comparisons import RENDERED, Rendering
from layerdiff_server.api.routing import api_router
from layerdiff_server.api.web.dependencies import Context, Paging, Reader, Sender
from layerdiff_server.errors import InvalidError
from layerdiff_server.store.comparisons import catalog, saved
from layerdiff_server.store.comparisons.queue import Pairing
from layerdiff_server.store.runs.listing import moment

router = api_router("reports")

_ID_LENGTH = 12  # of a run's id in a link
_JSON_BODY = {"content": {"application/json": {"schema": {"type": "object"}}}}


@router.get("/reports")
def list_reports(
    ctx: Reader,
    page: Paging,
    run: Annotated[Name | None, Query(description="Only those of this run.")] = None,
    standing: Annotated[
        bool, Query(description="Include each run's comparison with the project's baseline.")
    ] = True,
) -> Page[ReportEntry]:
    """Comparisons, isolations, audits and checks, newest first."""
    record = ctx.run(run) if run else None
    return catalog.list_reports(
        ctx.store,
        record.project if record else ctx.project,
        partial(_address, ctx),
        limit=page.limit,
        offset=page.offset,
        run=record,
        standing=standing,
        across_projects=ctx.identity.project is None,
    )


@router.post("/reports", status_code=201, openapi_extra={"requestBody": _JSON_BODY})
async def save_report(request: Request, ctx: Reader, _: Sender) -> Link:
    """Keep a report that a client made. It also needs the ingest scope.

    The body has `kind` and `report`, and may have `options`, `since` and `until`.
    """
    # The body may be large, so it is read here, after the token has been checked.
    with request.app.state.ingest_budgets.imports.borrow():
        return await anyio.to_thread.run_sync(_save, ctx, await request.body())


@router.get("/reports/{report}", response_model=Report, responses=RENDERED)
def get_report(ctx: Reader, report: str, rendered: Rendering) -> Response:
    """A report that a client saved."""
    return rendered(ctx.saved_report(report).report())


@router.post("/links")
def link_to_comparison(ctx: Reader, body: ComparisonRequest) -> Link:
    """The address of a comparison's or an audit's page. Nothing is computed or stored."""
    return Link(address=_address(ctx, ctx.requested(body)))


def _save(ctx: Context, data: bytes) -> Link:
    try:
        body = ReportToSave.model_validate_json(data)
        report = body.report
        request = ComparisonRequest(
            baseline=report.baseline.id,
            candidate=report.candidate.id,
            noise=report.noise.id if report.noise else "",
            **body.model_dump(include={"options", "since", "until"}),
        )
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    if report.verdict != decide(report.reasons):
        raise InvalidError(f"The report's reasons do not give its verdict, {report.verdict}.")
    run, pairing = ctx.run(request.candidate), ctx.still_stored(request)
    if pairing:
        request.options = pairing.options  # the project's may change later
    setup = pairing.key if pairing else None
    report_id = saved.save(ctx.store, run, body.kind, report, request, setup)
    return Link(address=catalog.saved_address(report_id, run.project))


def _address(ctx: Context, pairing: Pairing) -> str:
    """The noise run and the options are left out where they are the project's."""
    baseline, candidate, noise = pairing.baseline, pairing.candidate, pairing.noise
    is_one_project = all(run.project == candidate.project for run in (baseline, noise or baseline))
    query = catalog.project_query(candidate.project) if is_one_project else {}
    if not pairing.options.audit:
        query["baseline"] = baseline.id[:_ID_LENGTH]
    query["candidate"] = candidate.id[:_ID_LENGTH]
    usual = Context(ctx.services, ctx.identity, None).pairing(baseline.id, candidate.id)
    if not pairing.options.audit and (noise and noise.pk) != (usual.noise and usual.noise.pk):
        query["noise"] = noise.id[:_ID_LENGTH] if noise else ""
    if pairing.options != usual.options:
        query["options"] = pairing.options.model_dump_json(exclude_defaults=True)
    for end, time in vars(pairing.window).items():
        if time is not None:
            query[end] = moment(time).isoformat().replace("+00:00", "Z")
    return f"compare?{urlencode(query, safe=':')}"
