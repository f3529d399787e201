"""Which modules of a run made NaN or Inf, kept with the run so that lists need read no frames."""

import json
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import select, update

from layerdiff_core.format.codec import OpenFrame
from layerdiff_core.format.frame import Frame
from layerdiff_core.rows import STATISTICS
from layerdiff_server.errors import LostFrameError, NotFoundError
from layerdiff_server.store.db.schema import runs
from layerdiff_server.store.runs.frames import StoredRun
from layerdiff_server.store.runs.runs import RunRecord
from layerdiff_server.store.store import Store

_MOST_MODULES = 5


class Makers(NamedTuple):
    """The modules that make NaN or Inf in one frame, as the run's health names them."""

    if_first: list[str]  # if no earlier frame had any
    if_later: list[str]  # without those that may only read it back from a cache


def nonfinite_modules(frame: Frame) -> Makers:
    counts = ("nan", "posinf", "neginf")
    if not any(item.rows[count].any() for item in frame.passes for count in counts):
        return Makers([], [])
    # Imported here so that commands that meet no NaN start sooner.
    from layerdiff_analysis.health.scan import nonfinite_in

    first = nonfinite_in(frame, has_unseen_nonfinite=False)
    return Makers(first, first and nonfinite_in(frame, has_unseen_nonfinite=True))


def joined(known: list[str], found: Makers) -> list[str]:
    return list(dict.fromkeys(known + found.if_later if known else found.if_first))[:_MOST_MODULES]


def screen_next(store: Store) -> bool:
    """Read the newest run that was stored before ingest looked for NaN, if there is one."""
    unknown = runs.c.nonfinite.is_(None)
    with store.db.read() as connection:
        row = connection.execute(
            select(runs).where(unknown).order_by(runs.c.pk.desc()).limit(1)
        ).first()
    if row is None:
        return False
    source, modules = StoredRun(store, RunRecord.of(row)), list[str]()
    for key in source.frame_keys():
        with suppress(LostFrameError, NotFoundError):
            modules = joined(
                modules, nonfinite_modules(OpenFrame(source.read_frame(key)).with_rows(STATISTICS))
            )
    with store.db.write() as connection:
        connection.execute(
            update(runs).where(runs.c.pk == row.pk, unknown).values(nonfinite=json.dumps(modules))
        )
    return True
