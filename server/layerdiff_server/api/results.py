"""What one run shows with no comparison."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, get_args

from fastapi import Query, Response

from layerdiff_core.config.rules import Rules
from layerdiff_core.events import CheckName, CheckStatus, CustomMetric
from layerdiff_core.format.frame import Name
from layerdiff_core.models.api import (
    CheckResults,
    Gradient,
    Health,
    MetricValue,
    Page,
    WholeTensor,
)
from layerdiff_core.models.verdict import decide
from layerdiff_server.api.routing import BYTES, api_router, binary
from layerdiff_server.api.run_results import checks, gradients, tensors
from layerdiff_server.api.web.dependencies import (
    During,
    ModuleRules,
    Paging,
    PromptReader,
    Reader,
    RunInPath,
)
from layerdiff_server.store.runs.frames import events
from layerdiff_server.store.runs.projects import get_project

router = api_router("results")


@router.get("/runs/{run}/health")
def get_health(ctx: Reader, run: RunInPath, page: Paging, window: During) -> Health:
    """The first NaN or Inf, all-zero outputs, and float16 and float8 headroom."""
    record, calls = ctx.run_in_path(run), Counter[str]()
    for result in checks.check_results(ctx.store, record, window):
        calls[result.status] += result.calls
    findings, reasons = ctx.services.health(record.pk, window).judged(record, calls)
    return Health(verdict=decide(reasons), reasons=reasons, **page.of(findings))


@router.get("/runs/{run}/checks")
def get_checks(
    ctx: Reader,
    run: RunInPath,
    page: Paging,
    window: During,
    check: CheckName | None = None,
    status: CheckStatus | None = None,
) -> CheckResults:
    """The results of `shadow`, `check_ops` and `perturb`, failures first."""
    results = checks.check_results(ctx.store, ctx.run_in_path(run), window)
    results = [result for result in results if check in (None, result.check)]
    calls = {s: sum(r.calls for r in results if r.status == s) for s in get_args(CheckStatus)}
    return CheckResults(calls=calls, **page.of(r for r in results if status in (None, r.status)))


@router.get("/runs/{run}/metrics")
def get_metrics(
    ctx: Reader, run: RunInPath, page: Paging, name: str | None = None, module: ModuleRules = None
) -> Page[MetricValue]:
    """The numbers that analysis hooks returned."""
    rules = Rules.parse(module) if module else None
    values: Iterable[MetricValue] = (
        MetricValue(rank=rank, **event.model_dump(exclude={"kind"}))
        for rank, event in events(ctx.store, ctx.run_in_path(run), CustomMetric)
        if name in (None, event.name) and (rules is None or rules.matches(event.module))
    )
    return Page[MetricValue](**page.of(values))


@router.get("/runs/{run}/gradients")
def get_gradients(
    ctx: Reader,
    run: RunInPath,
    page: Paging,
    baseline: Annotated[Name | None, Query(description="The default is the project's.")] = None,
    parameter: str | None = None,
) -> Page[Gradient]:
    """Gradients by parameter and step, with the share of signs equal to the baseline's."""
    record = ctx.run_in_path(run)
    other = ctx.run(baseline) if baseline else get_project(ctx.store, record.project).baseline
    return Page[Gradient](**page.of(gradients.gradients(ctx.store, record, other, parameter)))


@router.get("/runs/{run}/tensors")
def list_tensors(
    ctx: Reader, run: RunInPath, page: Paging, module: ModuleRules = None
) -> Page[WholeTensor]:
    """The tensors that were kept whole."""
    rules = Rules.parse(module) if module else None
    found = tensors.list_tensors(ctx.source(ctx.run_in_path(run)), rules)
    return Page[WholeTensor](**page.of(found))


@router.get("/runs/{run}/tensors/{tensor}", response_class=Response, responses={200: binary(BYTES)})
def get_tensor(ctx: PromptReader, run: RunInPath, tensor: str) -> Response:
    """One whole tensor, as safetensors."""
    data = tensors.tensor_file(ctx.source(ctx.run_in_path(run)), tensor)
    return Response(data, media_type=BYTES)
