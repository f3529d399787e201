"""A project's baseline, noise run, options and webhook."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, delete, func, select, update

from layerdiff_core.models.report import CompareOptions
from layerdiff_server.errors import InvalidError
from layerdiff_server.store.db.schema import comparisons, projects, runs
from layerdiff_server.store.runs.runs import RunRecord, lock_run, run_by_pk
from layerdiff_server.store.store import Store


@dataclass(frozen=True)
class Setup:
    """All that a comparison depends on but its candidate."""

    baseline: RunRecord
    noise: RunRecord | None
    options: CompareOptions

    @property
    def key(self) -> str:
        # Defaults are left out, so that an option added later does not change old keys.
        options = self.options.model_dump_json(exclude_defaults=True)
        text = f"{self.baseline.pk} {self.noise.pk if self.noise else 0} {options}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def frames(self) -> int:
        if self.options.audit:  # its baseline is its candidate
            return 0
        return self.baseline.frames + (self.noise.frames if self.noise else 0)


@dataclass(frozen=True)
class ProjectRecord:
    name: str
    baseline: RunRecord | None
    noise: RunRecord | None
    options: CompareOptions
    webhook: str | None

    @property
    def setup(self) -> Setup | None:
        return Setup(self.baseline, self.noise, self.options) if self.baseline else None


def get_project(store: Store, name: str) -> ProjectRecord:
    with store.db.read() as connection:
        return read_project(connection, name)


def read_project(connection: Connection, name: str) -> ProjectRecord:
    row = connection.execute(select(projects).where(projects.c.name == name)).first()
    if row is None:
        return ProjectRecord(name, None, None, CompareOptions(), None)
    return ProjectRecord(
        name,
        row.baseline_pk and run_by_pk(connection, row.baseline_pk),
        row.noise_pk and run_by_pk(connection, row.noise_pk),
        CompareOptions.model_validate_json(row.options or "{}"),
        row.webhook,
    )


def change_project(store: Store, name: str, **changes: Any) -> ProjectRecord:
    """Set fields of `ProjectRecord`. A new setup has every run compared again."""
    this_project = projects.c.name == name
    with store.db.write() as connection:
        connection.execute(store.db.insert(projects).values(name=name).on_conflict_do_nothing())
        connection.execute(select(projects.c.name).where(this_project).with_for_update())
        for run in filter(None, (changes.get("baseline"), changes.get("noise"))):
            if run.project != name:
                raise InvalidError(
                    f'Run "{run.name}" is in project "{run.project}", not "{name}". '
                    "Choose a run of this project."
                )
            lock_run(connection, run)
        before = read_project(connection, name)
        project = replace(before, **changes)
        values = {
            "baseline_pk": project.baseline and project.baseline.pk,
            "noise_pk": project.noise and project.noise.pk,
            "options": project.options.model_dump_json(exclude_defaults=True),
            "setup": project.setup and project.setup.key,
            "webhook": project.webhook,
        }
        connection.execute(update(projects).where(this_project).values(values))
        if project.setup and changes.keys() != {"webhook"}:
            _mark_runs_changed(connection, name)
        if before.setup and before.setup.key != values["setup"]:
            _drop_backlog(connection, before.setup)
    return project


def _drop_backlog(connection: Connection, setup: Setup) -> None:
    """Jobs that only the scheduler asked for, and that nobody has begun."""
    connection.execute(
        delete(comparisons).where(
            comparisons.c.setup == setup.key,
            comparisons.c.due_at > 0,
            comparisons.c.requested == 1,
            comparisons.c.attempts == 0,
        )
    )


def _mark_runs_changed(connection: Connection, project: str) -> None:
    # Rows are locked in one order, so that two of these cannot deadlock.
    locked = select(runs.c.pk).where(runs.c.project == project).order_by(runs.c.pk)
    connection.execute(
        update(runs)
        .where(runs.c.pk.in_(locked.with_for_update(key_share=True)))
        .values(changed_at=0)
    )


def run_counts(store: Store) -> dict[str, int]:
    """Every project that has a run or a setting, by name."""
    with store.db.read() as connection:
        counts = dict.fromkeys(connection.scalars(select(projects.c.name)), 0)
        query = select(runs.c.project, func.count()).group_by(runs.c.project)
        counts.update((name, count) for name, count in connection.execute(query))
    return dict(sorted(counts.items()))
