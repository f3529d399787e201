"""The stored outcome of a comparison: its report and its tiles.

Tiles are written as they come, under a generation that readers see only once the report commits.
A change to their encoding must raise `ANALYSIS_VERSION`.
"""

import json
import secrets
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from sqlalchemy import Connection, Row, and_, delete, or_, select

from layerdiff_analysis import ANALYSIS_VERSION
from layerdiff_analysis.tile import COLUMN, METRICS, Tile
from layerdiff_core.models.report import Report
from layerdiff_core.models.verdict import Reason, decide
from layerdiff_server.errors import NotFoundError, SupersededError
from layerdiff_server.store.comparisons import queue
from layerdiff_server.store.comparisons.headline import Headline
from layerdiff_server.store.comparisons.queue import Lease, Pairing
from layerdiff_server.store.db.database import storable
from layerdiff_server.store.db.schema import comparisons, culprits, reports, runs, tiles
from layerdiff_server.store.store import Store

_PASSED_RUNS = 5


@dataclass
class TileSet:
    """The tiles that one `Comparison` object has given so far."""

    generation: str = field(default_factory=lambda: secrets.token_hex(8))
    count: int = 0
    size: int = 0


@dataclass(frozen=True)
class StoredComparison:
    _store: Store
    _pk: int
    _generation: str
    stamp: str  # changes whenever the report or the tiles do
    fresh: bool

    @classmethod
    def of(cls, store: Store, row: Row[Any], fresh: bool) -> "StoredComparison":
        stamp = f"{row.pk}-{row.generation}-{row.tile_count}-{row.candidate_frames}"
        return cls(store, row.pk, row.generation, stamp, fresh)

    def report(self) -> Report:
        with self._store.db.read() as connection:
            data = connection.scalar(
                select(reports.c.report).where(reports.c.comparison_pk == self._pk)
            )
        if data is None:
            raise NotFoundError("The report is gone: one of its runs was deleted. Compare again.")
        return Report.model_validate_json(zlib.decompress(data))

    def tiles(self, metrics: Sequence[str] = METRICS) -> Iterator[Tile]:
        """Tiles with just these metrics. One statement reads them, so they belong together."""
        in_force = and_(
            tiles.c.comparison_pk == comparisons.c.pk,
            tiles.c.generation == comparisons.c.generation,
            tiles.c.place < comparisons.c.tile_count,
        )
        query = (
            select(tiles.c.place, tiles.c.part, tiles.c.data)
            .join_from(comparisons, tiles, in_force)
            .where(comparisons.c.pk == self._pk)
            .where(tiles.c.part.in_(["head", "columns", "state", *metrics]))
            .order_by(tiles.c.place)
            .execution_options(yield_per=16)
        )
        with self._store.db.read() as connection, connection.execute(query) as rows:
            for _, parts in groupby(rows, lambda row: row.place):
                yield _decode_tile({row.part: row.data for row in parts})

    def plane(self, place: int, name: str) -> bytes:
        """The "state" or one metric of the tile that `tiles` gave at this place."""
        query = select(tiles.c.data).where(
            tiles.c.comparison_pk == self._pk,
            tiles.c.generation == self._generation,
            tiles.c.place == place,
            tiles.c.part == name,
        )
        with self._store.db.read() as connection:
            if (data := connection.scalar(query)) is None:
                raise SupersededError("The comparison has just been redone. Try again.")
        return bytes(data)


def passed_before(store: Store, pairing: Pairing) -> list[Report]:
    """Reports of the latest runs that began before the candidate and passed under its setup."""
    query = (
        select(reports.c.report)
        .join_from(reports, comparisons)
        .join(runs, runs.c.pk == comparisons.c.candidate_pk)
        .where(comparisons.c.setup == pairing.key, comparisons.c.verdict == "within_noise")
        .where(comparisons.c.analysis_version == ANALYSIS_VERSION)
        .where(runs.c.started_at < pairing.candidate.started_at)
        .order_by(runs.c.started_at.desc())
    )
    with store.db.read() as connection:
        found = connection.scalars(query.limit(_PASSED_RUNS)).all()
    return [Report.model_validate_json(zlib.decompress(data)) for data in found]


def culprit_modules(store: Store, comparison_pk: int) -> set[str]:
    query = select(culprits.c.module).where(culprits.c.comparison_pk == comparison_pk)
    with store.db.read() as connection:
        return set(connection.scalars(query))


def add_tile(store: Store, lease: Lease, tile_set: TileSet, tile: Tile) -> None:
    parts = _encode_tile(tile)
    key = {
        "comparison_pk": lease.row.pk,
        "generation": tile_set.generation,
        "place": tile_set.count,
    }
    with store.db.write() as connection:
        queue.renew(store, connection, lease)
        connection.execute(
            tiles.insert(), [{**key, "part": k, "data": v} for k, v in parts.items()]
        )
    tile_set.count += 1
    tile_set.size += sum(map(len, parts.values()))


def save_report(
    store: Store,
    connection: Connection,
    lease: Lease,
    tile_set: TileSet,
    report: Report,
    pause: float,
) -> None:
    pk = lease.row.pk
    data = zlib.compress(report.model_dump_json().encode(), 1)
    _replace_outcome(store, connection, lease, tile_set, pause, report.verdict, None, len(data))
    headline = Headline.of(report).model_dump_json()
    connection.execute(
        reports.insert(), {"comparison_pk": pk, "headline": headline, "report": data}
    )
    rows = [
        {"comparison_pk": pk, "place": i, "module": storable(c.module), "cls": storable(c.cls)}
        for i, c in enumerate(report.culprits)
    ]
    if rows:
        connection.execute(culprits.insert(), rows)


def save_failure(store: Store, lease: Lease, message: str, pause: float) -> None:
    """A comparison that could not be made counts as inconclusive, never as its last verdict."""
    verdict = decide([Reason(kind="doubt", code="comparison_failed")])
    with store.db.write() as connection:
        _replace_outcome(store, connection, lease, TileSet(), pause, verdict, storable(message), 0)


def _replace_outcome(
    store: Store,
    connection: Connection,
    lease: Lease,
    tile_set: TileSet,
    pause: float,
    verdict: str,
    error: str | None,
    report_size: int,
) -> None:
    queue.finish(
        store,
        connection,
        lease,
        pause,
        verdict=verdict,
        error=error,
        analysis_version=ANALYSIS_VERSION,
        candidate_frames=lease.pairing.candidate.frames,
        setup_frames=lease.pairing.frames,
        computed_at=time.time(),
        generation=tile_set.generation,
        tile_count=tile_set.count,
        bytes=tile_set.size + report_size,
    )
    pk = lease.row.pk
    superseded = or_(tiles.c.generation != tile_set.generation, tiles.c.place >= tile_set.count)
    connection.execute(delete(tiles).where(tiles.c.comparison_pk == pk, superseded))
    connection.execute(delete(reports).where(reports.c.comparison_pk == pk))
    connection.execute(delete(culprits).where(culprits.c.comparison_pk == pk))


def _encode_tile(tile: Tile) -> dict[str, bytes]:
    head = json.dumps([tile.modules, tile.requests, tile.contexts])
    return {
        "head": zlib.compress(head.encode(), 1),
        "columns": tile.columns.tobytes(),
        "state": tile.state.astype(np.uint8, copy=False).tobytes(),
        **{name: plane.astype("<f4", copy=False).tobytes() for name, plane in tile.metrics.items()},
    }


def _decode_tile(parts: dict[str, bytes]) -> Tile:
    modules, requests, contexts = json.loads(zlib.decompress(parts.pop("head")))
    columns = np.frombuffer(parts.pop("columns"), COLUMN)
    shape = (len(modules), len(columns))
    state = np.frombuffer(parts.pop("state"), np.uint8).reshape(shape)
    planes = {name: np.frombuffer(data, np.float32).reshape(shape) for name, data in parts.items()}
    return Tile(modules, columns, requests, contexts, state, planes)
