"""Routes for load balancers and monitoring."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from layerdiff_server.api.web.dependencies import ServerReader
from layerdiff_server.store.comparisons import queue
from layerdiff_server.store.comparisons.findings import finding_count

router = APIRouter(tags=["probes"])


@router.get("/healthz")
async def alive() -> dict[str, str]:
    """The process answers. Needs no token."""
    return {"status": "ok"}


@router.get("/readyz")
def ready(request: Request) -> dict[str, str]:
    """The database and the bucket answer too. Needs no token."""
    request.app.state.services.store.check()
    return {"status": "ok"}


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
)
def prometheus_metrics(ctx: ServerReader) -> Response:
    """This process's figures, for Prometheus."""
    metrics = ctx.services.metrics
    metrics.queued.set(queue.queued_count(ctx.store))
    metrics.findings.set(finding_count(ctx.store))
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
