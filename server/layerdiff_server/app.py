"""The FastAPI application."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module

import anyio
from fastapi import APIRouter, FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import Receive, Scope, Send

from layerdiff_core import __version__
from layerdiff_server.api.routing import PROBLEMS
from layerdiff_server.api.web.addresses import Addresses
from layerdiff_server.api.web.guards import Guards, IngestBudgets
from layerdiff_server.api.web.login import Login
from layerdiff_server.api.web.observe import Observe
from layerdiff_server.api.web.problems import handle_errors
from layerdiff_server.errors import UnavailableError
from layerdiff_server.jobs.comparer import WAITING_REQUESTS
from layerdiff_server.services import Services
from layerdiff_server.store.access.tokens import Gate


def create_app(services: Services, admin_token: str, prefix: str = "") -> FastAPI:
    """The caller starts and closes `services`. `prefix` is empty, or like "/layerdiff"."""
    app = FastAPIOffline(
        title="layerdiff",
        version=__version__,
        summary="Finds the layer at fault when a model's inference drifts.",
        redoc_url=None,
        static_url="/docs/static",
        redirect_slashes=False,  # behind a proxy the redirect would name the wrong host
        generate_unique_id_function=lambda route: route.name,
        lifespan=_lifespan,
    )
    app.state.services = services
    app.state.gate = Gate(services.store, admin_token)
    app.state.ingest_budgets = IngestBudgets()
    if services.on_demand:
        _add_routes_when_needed(app)
    else:
        for router in _routers():
            app.include_router(router, responses=PROBLEMS)
    handle_errors(app)
    # The last one added sees a request first.
    app.add_middleware(Login)
    app.add_middleware(Guards)
    app.add_middleware(Addresses, prefix=prefix)
    app.add_middleware(Observe, metrics=services.metrics)
    return app


def warm_up(app: FastAPI) -> None:
    """Do now what the first visitor would wait for. FastAPI builds a route at its first try."""
    from layerdiff_server.dashboard import assets  # as in `_routers`

    nowhere = {"type": "http", "method": "GET", "path": "/nowhere", "headers": []}
    for route in app.routes:
        route.matches(dict(nowhere))
    import_module("numpy.ma")  # np.unique imports it at its first call
    with suppress(UnavailableError):  # without Plotly the API still works, and the pages say so
        for path in assets.files():
            assets.compressed(path)


def _routers() -> Iterator[APIRouter]:
    """Routes are slow to build, so each group is imported in its turn. `compare` needs the first.

    All the methods of one path must be in one router.
    """
    from layerdiff_server.api import comparisons, reports

    yield from (comparisons.router, reports.router)
    from layerdiff_server.api import admin, audits, ingest, probes, projects, results, runs

    yield from (part.router for part in (ingest, runs, results, audits, projects, admin, probes))
    from layerdiff_server import dashboard

    yield dashboard.router


def _add_routes_when_needed(app: FastAPI) -> None:
    """Add one more router whenever no route takes a request, since a command uses only a few."""
    routers, not_found = _routers(), app.router.default

    async def add_and_retry(scope: Scope, receive: Receive, send: Send) -> None:
        if router := next(routers, None):
            app.include_router(router, responses=PROBLEMS)
        await (app.router if router else not_found)(scope, receive, send)

    app.router.default = add_and_retry


@asynccontextmanager
async def _lifespan(_: FastAPI) -> AsyncIterator[None]:
    # Each request that waits for a comparison holds a thread; the others must still find one.
    anyio.to_thread.current_default_thread_limiter().total_tokens += WAITING_REQUESTS
    yield
