"""The routes' dependencies: the caller, their project, and look-ups limited to that project."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Path, Query, Request
from pydantic import BeforeValidator, ValidationError

from layerdiff_core.config.rules import Rules
from layerdiff_core.config.typed_text import is_age, parse_age
from layerdiff_core.format import limits
from layerdiff_core.format.frame import Name
from layerdiff_core.models.api import ComparisonJob, ComparisonRequest, Scope
from layerdiff_core.models.prompts import without_prompts
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_server.api.web import access
from layerdiff_server.errors import ConflictError, InvalidError, NotFoundError
from layerdiff_server.jobs.comparer import Comparer
from layerdiff_server.services import Services
from layerdiff_server.store.access.tokens import Identity
from layerdiff_server.store.comparisons import saved
from layerdiff_server.store.comparisons.queue import Pairing, outdate_abandoned
from layerdiff_server.store.runs.frames import StoredRun
from layerdiff_server.store.runs.projects import get_project
from layerdiff_server.store.runs.runs import RunRecord, calibration_of, find_run
from layerdiff_server.store.runs.selection import SelectedRun
from layerdiff_server.store.runs.window import ALWAYS, Window
from layerdiff_server.store.store import Store

_MOST_RULES = 1_000
_LEAST_STEP_SECONDS = 10


@dataclass(frozen=True)
class Context:
    services: Services
    identity: Identity
    given_project: str | None

    @property
    def project(self) -> str:
        return self.given_project or self.identity.project or "default"

    @property
    def sees_prompts(self) -> bool:
        return self.identity.allows("prompts")

    def visible(self, report: Report) -> Report:
        return report if self.sees_prompts else without_prompts(report)

    @property
    def store(self) -> Store:
        return self.services.store

    @property
    def comparer(self) -> Comparer:
        return self.services.comparer

    def run(self, name_or_id: str) -> RunRecord:
        """Unless the request or its token names a project, an id is found in any."""
        anywhere = self.given_project is None and self.identity.project is None
        return find_run(self.store, self.project, name_or_id, any_project=anywhere)

    def run_in_path(self, segment: str) -> RunRecord:
        """`Addresses` leaves a segment's slashes escaped, so that routing does not split it."""
        return self.run(unquote(segment))

    def source(self, run: RunRecord, window: Window = ALWAYS) -> StoredRun:
        return SelectedRun(self.store, run, window) if window else StoredRun(self.store, run)

    def saved_report(self, report_id: str) -> saved.SavedReport:
        return saved.load(self.store, report_id, self.given_project or self.identity.project)

    def request(self, pairing: Pairing, *, retry_failed: bool = False) -> ComparisonJob:
        return self.comparer.request(pairing, self.identity.token_id, retry_failed=retry_failed)

    def requested(self, body: ComparisonRequest) -> Pairing:
        window = Window.between(body.since, body.until)
        return self.pairing(body.baseline, body.candidate, body.noise, body.options, window)

    def still_stored(self, body: ComparisonRequest) -> Pairing | None:
        """None if one of the runs is not in the store."""
        try:
            return self.requested(body)
        except NotFoundError:
            return None

    def pairing(
        self,
        baseline: str | None,
        candidate: str,
        noise: str | None = None,
        options: CompareOptions | None = None,
        window: Window = ALWAYS,
    ) -> Pairing:
        """What is None comes from the candidate's project. An empty `noise` means none."""
        baseline_run = self.run(baseline) if baseline else None
        candidate_run = self.run(candidate)
        project = get_project(self.store, candidate_run.project)
        if options:  # a request can change a project's gate, but not leave it out
            gates = options.gates.over(project.options.gates)
            options = options.model_copy(update={"gates": gates})
        if options and options.audit:
            if noise or (baseline_run and baseline_run.pk != candidate_run.pk):
                raise InvalidError("An audit is of one run. Name no baseline and no noise run.")
            return Pairing(candidate_run, None, checked_options(options), candidate_run, window)
        if (baseline_run := baseline_run or project.baseline) is None:
            raise ConflictError(
                f'Project "{project.name}" has no baseline. Name one here, '
                "or set it with `layerdiff baseline set RUN`."
            )
        noise_run = self.run(noise) if noise else None
        # The project's noise run measures noise around the project's baseline, and no other.
        if noise is None and (project.baseline or baseline_run).pk == baseline_run.pk:
            noise_run = project.noise
        if noise is None and not (project.baseline and project.baseline.pk == baseline_run.pk):
            noise_run = noise_run or calibration_of(self.store, baseline_run)
        if noise is None and noise_run and not project.noise and noise_run.pk == candidate_run.pk:
            noise_run = None
        options = project.options if options is None else checked_options(options)
        return Pairing(baseline_run, noise_run, options, candidate_run, window)


def parsed_options(options: str | None) -> CompareOptions | None:
    try:
        return CompareOptions.model_validate_json(options) if options else None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("options", *first["loc"])))[:200]
        raise InvalidError(f"The request is not valid. {place}: {first['msg']}.") from None


def checked_options(options: CompareOptions) -> CompareOptions:
    if len(options.limits) + len(options.classes) > _MOST_RULES:
        raise InvalidError(f"The options have over {_MOST_RULES} rules. Use globs.")
    try:
        options.model_dump_json()
    except ValueError:
        raise InvalidError("The options hold text that is not valid Unicode.") from None
    for rule in (*options.limits, *options.classes):
        Rules.parse(rule)
    for rule, limit in options.limits.items():
        if limit < 0:
            raise InvalidError(f"The limit of {rule[:100]!r} is {limit}. It must be 0 or more.")
    return options


def _allowing(*scopes: Scope, all_projects: bool = False) -> Callable[..., Context]:
    def context(
        request: Request,
        bearer: access.Bearer,
        project: Annotated[
            Name | None, Query(description='The default is the token\'s project, or "default".')
        ] = None,
    ) -> Context:
        identity = access.identify(request, bearer)
        access.require_scope(identity, scopes)
        found = Context(request.app.state.services, identity, project)
        access.require_project(identity, None if all_projects else found.project)
        if "ingest" not in scopes:  # read the spool first, so that a run that just ended is found
            found.services.intake.take_in()
            if found.services.on_demand:  # no worker is there to notice
                outdate_abandoned(found.store)
        return found

    return context


Sender = Annotated[Context, Depends(_allowing("ingest"))]
SenderOrReader = Annotated[Context, Depends(_allowing("ingest", "read"))]
Reader = Annotated[Context, Depends(_allowing("read"))]
Admin = Annotated[Context, Depends(_allowing("admin"))]
ServerReader = Annotated[Context, Depends(_allowing("read", all_projects=True))]
ServerAdmin = Annotated[Context, Depends(_allowing("admin", all_projects=True))]


def _prompt_reader(ctx: Reader) -> Context:
    access.require_scope(ctx.identity, ("prompts",))
    return ctx


def _with_prompts(
    ctx: Reader,
    with_prompts: Annotated[
        bool, Query(description="Keep tokens and command lines in a file. Needs `prompts`.")
    ] = False,
) -> bool:
    if with_prompts:
        access.require_scope(ctx.identity, ("prompts",))
    return with_prompts


PromptReader = Annotated[Context, Depends(_prompt_reader)]
WithPrompts = Annotated[bool, Depends(_with_prompts)]

RunInPath = Annotated[
    str, Path(description="A name, with `/` written as `%2F`, or an id.", max_length=1_000)
]


Tags = Annotated[
    list[Name],
    Query(default_factory=list, max_length=limits.TAGS, description="Runs with all of these."),
]
ModuleRules = Annotated[str | None, Query(description="Rules, as in LAYERDIFF_INCLUDE.")]


def _age_as_time(text: object) -> object:
    if not is_age(str(text)):
        return text
    return datetime.now(timezone.utc) - timedelta(seconds=parse_age(str(text)))


Moment = Annotated[datetime | None, BeforeValidator(_age_as_time)]


async def _window(
    since: Annotated[Moment, Query(description="Only passes from this time or age on.")] = None,
    until: Annotated[Moment, Query(description="Only passes before it.")] = None,
) -> Window:
    return Window.between(since, until)


During = Annotated[Window, Depends(_window)]


async def _steady_window(request: Request, window: During) -> Window:
    """Round an age down to a step of time, so that the polls of one view share a comparison."""
    ends = dict(vars(window))
    for name, time in vars(window).items():
        if is_age(text := request.query_params.get(name, "")):
            ends[name] = time - time % max(parse_age(text) / 60, _LEAST_STEP_SECONDS)
    return Window(**ends)


SteadyWindow = Annotated[Window, Depends(_steady_window)]


@dataclass(frozen=True)
class _Paging:
    limit: int
    offset: int

    def of(self, items: Iterable[object]) -> dict[str, Any]:
        """The fields of a `Page`. Items outside the page are counted but not kept."""
        chosen, total = [], 0
        for total, item in enumerate(items, 1):
            if self.offset < total <= self.offset + self.limit:
                chosen.append(item)
        return {"items": chosen, "total": total, "limit": self.limit, "offset": self.offset}


async def _paging(
    limit: Annotated[int, Query(ge=1, le=1_000)] = 100,
    offset: Annotated[int, Query(ge=0, lt=1 << 31)] = 0,
) -> _Paging:
    return _Paging(limit, offset)


Paging = Annotated[_Paging, Depends(_paging)]
