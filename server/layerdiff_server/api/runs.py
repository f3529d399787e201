"""Runs: finding, tagging, steering, exporting and deleting them."""

from typing import Annotated

from fastapi import Path, Query, Response
from fastapi.responses import StreamingResponse

from layerdiff_core.config.context_filter import ContextFilter
from layerdiff_core.config.rules import Rules
from layerdiff_core.config.steps import Steps
from layerdiff_core.config.typed_text import parse_share
from layerdiff_core.format import archive, codec, limits
from layerdiff_core.format.frame import FrameKey, HexId, Name
from layerdiff_core.models.api import Control, ControlChange, FrameEntry, Page, Run, RunChange
from layerdiff_core.models.report import Verdict
from layerdiff_server.api.routing import api_router, binary
from layerdiff_server.api.web.dependencies import (
    Admin,
    Paging,
    PromptReader,
    Reader,
    RunInPath,
    SenderOrReader,
    Tags,
)
from layerdiff_server.store.runs import frames, listing, runs, transfer

router = api_router("runs")


@router.get("/runs")
def list_runs(
    ctx: Reader,
    page: Paging,
    tag: Tags,
    name: Name | None = None,
    search: Annotated[
        str | None, Query(max_length=limits.NAME_LENGTH, description="In name, tag or model.")
    ] = None,
    verdict: Verdict | None = None,
) -> Page[Run]:
    """The project's runs, newest first."""
    return listing.list_runs(
        ctx.store,
        ctx.project,
        limit=page.limit,
        offset=page.offset,
        tags=tag,
        name=name,
        search=search,
        verdict=verdict,
    )


@router.get("/tags")
def list_tags(ctx: Reader, page: Paging) -> Page[str]:
    """The tags of the project's runs, in order of name."""
    return Page[str](**page.of(listing.project_tags(ctx.store, ctx.project)))


@router.get("/runs/{run}")
def get_run(ctx: Reader, run: RunInPath) -> Run:
    """A name means the newest run of that name."""
    return listing.describe_run(ctx.store, ctx.run_in_path(run))


@router.patch("/runs/{run}")
def change_run(ctx: Admin, run: RunInPath, change: RunChange) -> Run:
    """Replace the run's tags."""
    record = ctx.run_in_path(run)
    runs.set_tags(ctx.store, record, change.tags)
    return listing.describe_run(ctx.store, record)


@router.delete("/runs/{run}", status_code=204)
def delete_run(ctx: Admin, run: RunInPath) -> None:
    """Delete the run and its comparisons. A baseline or noise run is refused."""
    runs.delete_run(ctx.store, ctx.run_in_path(run))
    ctx.store.db.release_space()


@router.get("/runs/{run}/control")
def get_control(ctx: SenderOrReader, run: RunInPath) -> Control:
    """The overrides that the run's agents poll for."""
    record = ctx.run_in_path(run)
    runs.note_poll(ctx.store, record)
    return runs.get_control(ctx.store, record)


@router.put("/runs/{run}/control")
def change_control(ctx: Admin, run: RunInPath, change: ControlChange) -> Control:
    """Turn recording on or off, or refilter it, in a live process. Absent keys stay."""
    for rules in (change.include, change.exclude, change.full):
        Rules.parse(rules or "")
    Steps.parse(change.steps or "")
    ContextFilter.parse(change.filter or "")
    parse_share("1" if change.sample is None else change.sample)
    return runs.change_control(ctx.store, ctx.run_in_path(run), change)


@router.get("/runs/{run}/frames")
def list_frames(ctx: Reader, run: RunInPath, page: Paging) -> Page[FrameEntry]:
    return frames.list_frames(ctx.store, ctx.run_in_path(run), page.limit, page.offset)


@router.get(
    "/runs/{run}/frames/{stream}/{seq}",
    response_class=Response,
    responses={200: binary(codec.MEDIA_TYPE)},
)
def get_frame(
    ctx: PromptReader, run: RunInPath, stream: HexId, seq: Annotated[int, Path(ge=0, lt=1 << 31)]
) -> Response:
    """A frame, byte for byte as it was sent."""
    data = ctx.source(ctx.run_in_path(run)).read_frame(FrameKey(stream, seq))
    return Response(data, media_type=codec.MEDIA_TYPE)


@router.get(
    "/runs/{run}/export", response_class=Response, responses={200: binary(archive.MEDIA_TYPE)}
)
def export_run(ctx: PromptReader, run: RunInPath) -> Response:
    """The run as one file, for `POST /api/v1/import`."""
    record = ctx.run_in_path(run)
    return StreamingResponse(
        transfer.export_run(ctx.store, record),
        media_type=archive.MEDIA_TYPE,
        headers={"Content-Disposition": f'attachment; filename="{record.id}{archive.SUFFIX}"'},
    )
