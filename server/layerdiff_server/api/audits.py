"""Checking a run with no baseline."""

from typing import Annotated

from fastapi import Path, Response

from layerdiff_core.models.api import AuditFinding, NextSlice, Page, SliceRequest, SliceResult
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_server.api.comparisons import RENDERED, Rendering
from layerdiff_server.api.routing import api_router
from layerdiff_server.api.web.dependencies import (
    During,
    Paging,
    PromptReader,
    Reader,
    RunInPath,
    Sender,
)
from layerdiff_server.jobs.audits import note_findings
from layerdiff_server.store.comparisons.findings import findings_of
from layerdiff_server.store.comparisons.slice_results import add_result
from layerdiff_server.store.runs import slices
from layerdiff_server.store.runs.runs import lock_run
from layerdiff_server.store.runs.window import Window

router = api_router("audits")


@router.get("/runs/{run}/audit", response_model=Report, responses=RENDERED)
def audit(
    ctx: Reader, run: RunInPath, window: During, rendered: Rendering, bitwise: bool = False
) -> Response:
    """Copies of one prefix within the run must agree. What a reference found counts too."""
    options = CompareOptions(audit="bitwise" if bitwise else "copies")
    pairing = ctx.pairing(None, ctx.run_in_path(run).id, None, options, window)
    return rendered(ctx.comparer.wait(pairing).report())


@router.get("/runs/{run}/findings")
def list_findings(ctx: Reader, run: RunInPath, page: Paging) -> Page[AuditFinding]:
    """What audits have found so far, oldest first."""
    record = ctx.run_in_path(run)
    with ctx.store.db.read() as connection:
        return Page[AuditFinding](**page.of(findings_of(connection, record.pk)))


@router.post("/runs/{run}/slices")
def take_slice(ctx: PromptReader, _: Sender, run: RunInPath, body: SliceRequest) -> NextSlice:
    """The next frames for `audit --reference` to replay. It needs read, prompts and ingest."""
    record, window = ctx.run_in_path(run), Window.between(body.since, body.until)
    if body.after is None:
        found = slices.claim_slice(ctx.store, record, window)
    else:
        found = slices.slice_after(ctx.store, record, body.after, window)
    return NextSlice(slice=found, has_ended=found is None and record.state == "finished")


@router.put("/runs/{run}/slices/{start}", status_code=204)
def finish_slice(
    ctx: Reader,
    _: Sender,
    run: RunInPath,
    start: Annotated[int, Path(ge=0, lt=1 << 62)],
    result: SliceResult,
) -> None:
    """Store what the reference found. It also needs the ingest scope."""
    record = ctx.run_in_path(run)
    evidence = result.model_dump(include={"reference", "since", "until"})
    with ctx.store.db.write() as connection:
        lock_run(connection, record)
        is_new = note_findings(ctx.store, connection, record, "reference", result, **evidence)
        add_result(ctx.store, connection, record.pk, start, result)
        slices.finish_slice(connection, record, start, is_new)
    ctx.services.metrics.replayed.inc(result.tokens)
