"""Which modules of a run made NaN or Inf, kept with the run so that lists need read no frames."""

import json
from contextlib import suppress

from sqlalchemy import select, update

from layerdiff_core.codec import decode_frame
from layerdiff_core.frame import Frame
from layerdiff_server.errors import LostFrameError, NotFoundError
from layerdiff_server.store.frames import StoredRun
from layerdiff_server.store.runs import RunRecord
from layerdiff_server.store.schema import runs
from layerdiff_server.store.store import Store

_MOST_MODULES = 5


def nonfinite_modules(frame: Frame) -> list[str]:
    """As the run's health names them."""
    if not any(item.rows[count].any() for item in frame.passes for count in ("nan", "posinf")):
        return []
    # Imported here so that commands that meet no NaN start sooner.
    from layerdiff_server.analysis.health.scan import HealthScan

    scan = HealthScan()
    scan.add(frame)
    return [finding.module for finding in scan.findings() if finding.kind == "nonfinite"]


def joined(known: list[str], found: list[str]) -> list[str]:
    return list(dict.fromkeys(known + found))[:_MOST_MODULES]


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
            modules = joined(modules, nonfinite_modules(decode_frame(source.read_frame(key))))
    with store.db.write() as connection:
        connection.execute(
            update(runs).where(runs.c.pk == row.pk, unknown).values(nonfinite=json.dumps(modules))
        )
    return True
