"""Finding, changing and deleting single runs."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Row, delete, exc, literal, select, true, update

from layerdiff_core.format import spool
from layerdiff_core.format.frame import RunInfo
from layerdiff_core.models.api import Control, ControlChange
from layerdiff_core.models.git_state import GitState
from layerdiff_core.models.report import RunRef
from layerdiff_core.models.tags import NOISE_TAG
from layerdiff_core.notices import closest
from layerdiff_server.errors import ConflictError, NotFoundError
from layerdiff_server.store.db.schema import frames, loose_objects, runs, tags
from layerdiff_server.store.store import Store

NEWEST_FIRST = (runs.c.started_at.desc(), runs.c.pk.desc())

_ID_PREFIX = re.compile(r"[0-9a-f]{8,31}")
_NAMES_TO_SUGGEST_FROM = 500
_LIVE_SECONDS = 15
_POLL_PRECISION_SECONDS = 60


@dataclass(frozen=True)
class RunRecord:
    """A run as it stood when it was looked up."""

    pk: int
    id: str
    name: str
    project: str
    started_at: float
    updated_at: float
    frames: int
    tokens: int
    streams: int
    goodbyes: int
    trimmed: int
    git: str | None

    @classmethod
    def of(cls, row: Row[Any]) -> "RunRecord":
        return cls(*(getattr(row, name) for name in cls.__dataclass_fields__))

    @property
    def state(self) -> Literal["live", "idle", "finished"]:
        if self.goodbyes >= max(self.streams, 1):
            return "finished"
        return "live" if time.time() - self.updated_at < _LIVE_SECONDS else "idle"

    @property
    def end(self) -> int:
        """The place of the next frame to arrive. Frames count too, so that no two share one."""
        return self.tokens + self.frames

    @property
    def git_state(self) -> GitState | None:
        return GitState.model_validate_json(self.git) if self.git else None

    @property
    def ref(self) -> RunRef:
        return RunRef(id=self.id, name=self.name, project=self.project, git=self.git_state)

    @property
    def info(self) -> RunInfo:
        return RunInfo.model_validate(vars(self) | {"git": self.git_state})


_RECORDS = select(*(runs.c[name] for name in RunRecord.__dataclass_fields__))


def find_run(store: Store, project: str, text: str, *, any_project: bool = False) -> RunRecord:
    """By id, else the newest of that name, else by the start of an id.

    With `any_project` an id is found wherever it is.
    """
    in_project = runs.c.project == project
    reach = true() if any_project else in_project
    with store.db.read() as connection:
        found = _newest(connection, 1, runs.c.id == text, reach) or _newest(
            connection, 1, runs.c.name == text, in_project
        )
        if not found and _ID_PREFIX.fullmatch(text):
            found = _newest(connection, 2, runs.c.id.between(text, text.ljust(32, "f")), reach)
        if len(found) == 1:
            return found[0]
        recent = _newest(connection, _NAMES_TO_SUGGEST_FROM, in_project)
    if found:
        raise ConflictError(f'Several runs have an id that starts with "{text}". Give more of it.')
    guess = closest(text, [run.name for run in recent])
    hint = f' Closest: "{guess}".' if guess else ""
    raise NotFoundError(
        f'No run named "{text[:200]}" in project "{project}".{hint} '
        "List them with `layerdiff runs`."
    )


def run_by_id(store: Store, run_id: str) -> RunRecord | None:
    with store.db.read() as connection:
        return next(iter(_newest(connection, 1, runs.c.id == run_id)), None)


def calibration_of(store: Store, baseline: RunRecord) -> RunRecord | None:
    """The noise run that `replay --calibrate` made beside this baseline."""
    tagged = select(tags.c.run_pk).where(tags.c.tag == NOISE_TAG + baseline.id)
    with store.db.read() as connection:
        found = _newest(connection, 1, runs.c.pk.in_(tagged), runs.c.project == baseline.project)
    return next(iter(found), None)


def run_by_pk(connection: Connection, pk: int) -> RunRecord:
    if found := _newest(connection, 1, runs.c.pk == pk):
        return found[0]
    raise NotFoundError("The run has just been deleted. List the others with `layerdiff runs`.")


def _newest(connection: Connection, limit: int, *where: ColumnElement[bool]) -> list[RunRecord]:
    query = _RECORDS.where(*where).order_by(*NEWEST_FIRST).limit(limit)
    return [RunRecord(*row) for row in connection.execute(query)]


def lock_run(connection: Connection, run: RunRecord) -> None:
    """Keep the run from changing or vanishing until the transaction ends."""
    connection.execute(select(runs.c.pk).where(runs.c.pk == run.pk).with_for_update(key_share=True))
    run_by_pk(connection, run.pk)


def add_tags(connection: Connection, run_pk: int, names: Iterable[str]) -> None:
    if rows := [{"run_pk": run_pk, "tag": name} for name in set(names)]:
        connection.execute(tags.insert(), rows)


def set_tags(store: Store, run: RunRecord, names: Iterable[str]) -> None:
    with store.db.write() as connection:
        lock_run(connection, run)
        connection.execute(delete(tags).where(tags.c.run_pk == run.pk))
        add_tags(connection, run.pk, names)


def get_control(store: Store, run: RunRecord) -> Control:
    with store.db.read() as connection:
        return _control(connection, run)


def note_poll(store: Store, run: RunRecord) -> None:
    """An agent that sends no frames, because it is paused or has no traffic, still polls."""
    stale = (runs.c.pk == run.pk) & (runs.c.polled_at < time.time() - _POLL_PRECISION_SECONDS)
    with store.db.read() as connection:
        if connection.scalar(select(runs.c.pk).where(stale)) is None:
            return
    with store.db.write() as connection:
        connection.execute(update(runs).where(stale).values(polled_at=time.time()))


def change_control(store: Store, run: RunRecord, change: ControlChange) -> Control:
    with store.db.write() as connection:
        lock_run(connection, run)
        control = _control(connection, run).model_copy(update=change.model_dump(exclude_unset=True))
        text = control.model_dump_json()
        connection.execute(update(runs).where(runs.c.pk == run.pk).values(control=text))
        with suppress(OSError):  # an agent with no server reads this copy
            spool.write_atomically(spool.control_path(store.directory, run.id), text.encode())
    return control


def _control(connection: Connection, run: RunRecord) -> Control:
    text = connection.scalar(select(runs.c.control).where(runs.c.pk == run.pk))
    return Control.model_validate_json(text or "{}")


def release_objects(connection: Connection, which_frames: ColumnElement[bool]) -> None:
    """Have the next sweep remove these frames' objects from S3."""
    in_bucket = select(frames.c.object_key, literal(0.0)).where(
        which_frames, frames.c.object_key.is_not(None)
    )
    connection.execute(loose_objects.insert().from_select(loose_objects.c.keys(), in_bucket))


def delete_run(store: Store, run: RunRecord) -> None:
    """Remove the run with its frames and comparisons. Its objects in S3 go at the next sweep."""
    try:
        with store.db.write() as connection:
            lock_run(connection, run)
            release_objects(connection, frames.c.run_pk == run.pk)
            connection.execute(delete(runs).where(runs.c.pk == run.pk))
    except exc.IntegrityError:
        raise ConflictError(
            f'Run "{run.name}" is the baseline or the noise run of project "{run.project}". '
            "Choose another one first."
        ) from None
    spool.remove(spool.control_path(store.directory, run.id))
