"""Frames and exported runs coming in."""

import tempfile
from contextlib import ExitStack
from typing import IO, Annotated

import anyio
from fastapi import Query, Request

from layerdiff_core.format import archive
from layerdiff_core.format.frame import Name
from layerdiff_core.models.api import Receipt, Run
from layerdiff_server.api.routing import BYTES, api_router, binary
from layerdiff_server.api.web import access, guards
from layerdiff_server.api.web.dependencies import Context, Sender
from layerdiff_server.errors import UnavailableError
from layerdiff_server.store.runs.ingest import checked_frame, store_frame
from layerdiff_server.store.runs.listing import describe_run
from layerdiff_server.store.runs.transfer import import_run

router = api_router("ingest")


@router.post("/frames", openapi_extra={"requestBody": binary(BYTES)})
async def send_frame(request: Request, ctx: Sender) -> Receipt:
    """Store one frame. The answer comes after the commit, and sending it again is harmless."""
    budgets: guards.IngestBudgets = request.app.state.ingest_budgets
    with ExitStack() as borrowed:
        borrowed.enter_context(budgets.requests.borrow())
        # Borrowing a known size at once keeps large frames from starving one another halfway.
        size = guards.declared_size(request)
        borrowed.enter_context(budgets.bytes.borrow(size or 0))
        body = bytearray()
        async for chunk in request.stream():
            if size is None:
                borrowed.enter_context(budgets.bytes.borrow(len(chunk)))
            body += chunk
        return await anyio.to_thread.run_sync(
            _store, ctx, memoryview(body), limiter=budgets.threads
        )


@router.post("/import", openapi_extra={"requestBody": binary(BYTES)})
async def import_exported_run(
    request: Request,
    ctx: Sender,
    name: Annotated[Name | None, Query(description="The default is the run's own.")] = None,
) -> Run:
    """Store an exported run, all of it or none. Without `project` it keeps its own."""
    try:
        with (
            request.app.state.ingest_budgets.imports.borrow(),
            tempfile.TemporaryFile(dir=ctx.store.directory) as file,  # /tmp may be memory
        ):
            async for chunk in request.stream():
                await anyio.to_thread.run_sync(file.write, chunk)
            return await anyio.to_thread.run_sync(_import, ctx, file, name)
    except OSError as error:
        raise UnavailableError(
            f"The upload cannot be held in {ctx.store.directory}: {error.strerror}."
        ) from None


def _store(ctx: Context, data: memoryview) -> Receipt:
    frame = checked_frame(data)
    access.require_project(ctx.identity, frame.run.project)
    is_new = store_frame(ctx.store, frame, data)
    ctx.services.metrics.count_frame(frame, len(data), is_new)
    return Receipt(run_id=frame.run.id, duplicate=not is_new)


def _import(ctx: Context, file: IO[bytes], name: str | None) -> Run:
    file.seek(0)
    info = archive.read_archive(file)[0]
    project = ctx.given_project or ctx.identity.project or info.project
    info = info.model_copy(update={"name": name or info.name, "project": project})
    return describe_run(ctx.store, import_run(ctx.store, file, info))
