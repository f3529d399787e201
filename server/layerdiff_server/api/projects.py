"""Projects and their settings."""

from typing import Any

from layerdiff_core.models.api import (
    Baseline,
    BaselineChange,
    Page,
    Project,
    ProjectSettings,
    ProjectSettingsChange,
    Webhook,
)
from layerdiff_server.api.routing import api_router
from layerdiff_server.api.web.dependencies import (
    Admin,
    Paging,
    Reader,
    ServerAdmin,
    checked_options,
)
from layerdiff_server.errors import InvalidError
from layerdiff_server.store.runs.projects import (
    ProjectRecord,
    change_project,
    get_project,
    run_counts,
)
from layerdiff_server.store.runs.runs import calibration_of

router = api_router("projects")


@router.get("/projects")
def list_projects(ctx: Reader, page: Paging) -> Page[Project]:
    """The projects that the token can read."""
    visible = (
        Project(name=name, runs=count)
        for name, count in run_counts(ctx.store).items()
        if ctx.identity.project in (None, name)
    )
    return Page[Project](**page.of(visible))


@router.get("/baseline")
def get_baseline(ctx: Reader) -> Baseline:
    return _baseline(get_project(ctx.store, ctx.project))


@router.put("/baseline")
def set_baseline(ctx: Admin, change: BaselineChange) -> Baseline:
    """Pin this very run, not its name, and compare the project's other runs with it."""
    run = ctx.run(change.run)
    changes = {"baseline": run}
    if calibration := calibration_of(ctx.store, run):
        changes["noise"] = calibration
    return _baseline(change_project(ctx.store, run.project, **changes))


@router.delete("/baseline", status_code=204)
def clear_baseline(ctx: Admin) -> None:
    change_project(ctx.store, ctx.project, baseline=None)


@router.get("/settings")
def get_settings(ctx: Reader) -> ProjectSettings:
    return _settings(get_project(ctx.store, ctx.project))


@router.put("/settings")
def change_settings(ctx: Admin, change: ProjectSettingsChange) -> ProjectSettings:
    """Set the project's noise run or options, and compare its runs again. Absent keys stay."""
    changes: dict[str, Any] = {}
    if "noise" in change.model_fields_set:
        changes["noise"] = ctx.run(change.noise) if change.noise else None
    if "options" in change.model_fields_set:
        if change.options.audit:
            raise InvalidError("An audit is no setting of a project. Run `layerdiff audit RUN`.")
        changes["options"] = checked_options(change.options)
    return _settings(change_project(ctx.store, ctx.project, **changes))


@router.get("/webhook")
def get_webhook(ctx: ServerAdmin) -> Webhook:
    return Webhook(url=get_project(ctx.store, ctx.project).webhook)


@router.put("/webhook")
def set_webhook(ctx: ServerAdmin, webhook: Webhook) -> Webhook:
    """Have each new regression of the project posted to a URL, or to none.

    The server will call whatever it is given, so this takes an admin of all projects.
    """
    return Webhook(url=change_project(ctx.store, ctx.project, webhook=webhook.url).webhook)


def _baseline(project: ProjectRecord) -> Baseline:
    return Baseline(project=project.name, run=project.baseline.ref if project.baseline else None)


def _settings(project: ProjectRecord) -> ProjectSettings:
    return ProjectSettings(
        noise=project.noise.ref if project.noise else None, options=project.options
    )
