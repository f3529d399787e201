"""Ingest rate, list latency with 10,000 runs, and the latency of a small comparison.

    python -m benchmarks.server [--sqlite-only]

Each figure is taken over HTTP from a real `layerdiff serve` on loopback, with durable commits.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from sqlalchemy import select

from layerdiff_core.format.codec import encode_frame
from layerdiff_server.store.db import schema
from layerdiff_server.store.db.database import Database
from tests.support.postgres import Postgres
from tests.support.servers import Server, wait_for
from tests.support.synthetic import synthetic_frames

MODULES = 500  # about the number of distinct tensors in one pass of SmolLM2-135M
RUNS = 10_000


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sqlite-only", action="store_true")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        measure("SQLite", Path(folder), f"sqlite:///{folder}/benchmark.db")
        if not args.sqlite_only:
            with Postgres(durable=True) as postgres:
                measure("Postgres", Path(folder), postgres.new_url())


def measure(label, folder, url):
    with Server(folder / label, env={"LAYERDIFF_DATABASE_URL": url}) as server:
        server.http.event_hooks["response"] = [lambda response: response.raise_for_status()]
        for tokens, senders, frames in [(1, 16, 40), (16, 1, 100), (16, 16, 10), (256, 1, 8)]:
            rate = ingest_rate(server, tokens, senders, frames)
            what = f"ingest, {tokens}-token frames, {senders} at a time"
            print(f"{label:9}{what:48}{rate:12,.0f} rows/s", flush=True)
        latencies = {"compare 96 tokens, not cached": compare_seconds(server)}
        fill_with_runs(server, url)
        for path in ("runs?", "runs?search=99&", "regressions?", "regressions?module=layers.2&"):
            what = f"GET {path[:-1]}, {RUNS:,} runs"
            latencies[what] = median_seconds(server, [f"/api/v1/{path}project=many"] * 21)
        for what, seconds in latencies.items():
            print(f"{label:9}{what:48}{seconds * 1000:12,.0f} ms", flush=True)


def ingest_rate(server, tokens, senders, frames):
    """Frames are encoded beforehand. Each sender has a run of its own."""
    (template,) = synthetic_frames("ingest", modules=MODULES, tokens=tokens, per_frame=tokens)
    template.events.clear()

    def encoded_run():
        run = template.run.model_copy(update={"id": uuid.uuid4().hex})
        return [encode_frame(dataclasses.replace(template, run=run, seq=n)) for n in range(frames)]

    def send(run):
        for data in run:
            server.http.post("/api/v1/frames", content=data)

    runs = [encoded_run() for _ in range(senders)]
    started = time.perf_counter()
    with ThreadPoolExecutor(senders) as pool:
        list(pool.map(send, runs))
    return senders * frames * len(template.passes[0].rows) / (time.perf_counter() - started)


def compare_seconds(server):
    """Every request names a new candidate, so none is answered from the store."""
    shape = {"modules": MODULES, "tokens": 96, "per_frame": 32}
    server.send(synthetic_frames("base", **shape))
    ids = [server.send(synthetic_frames("bad", fault="layers.250", **shape)) for _ in range(7)]
    return median_seconds(server, [f"/api/v1/compare?baseline=base&candidate={i}" for i in ids])


def fill_with_runs(server, url):
    """Judge one good and one bad run, then copy their rows: one run in ten regresses."""
    for name, fault in [("base", None), ("good", None), ("bad", "layers.2")]:
        server.send(synthetic_frames(name, project="many", tags=("nightly",), fault=fault))
    server.http.put("/api/v1/baseline?project=many", json={"run": "base"})
    wait_for(lambda: not server.http.get("/api/v1/regressions?project=many").json()["pending"])
    with closing(Database(url)) as database, database.write() as connection:
        good, bad = (rows_of_run(connection, name) for name in ("good", "bad"))
        copies = [copied(good if index % 10 else bad, index) for index in range(RUNS - 3)]
        for table in good:
            connection.execute(table.insert(), [row for copy in copies for row in copy[table]])
        if not database.is_sqlite:
            connection.exec_driver_sql("ANALYZE")  # as autovacuum would have, over 10,000 runs
    page = server.http.get("/api/v1/regressions?project=many").json()
    assert (page["total"] + page["passed"], page["pending"]) == (RUNS - 1, 0), page


def rows_of_run(connection, name):
    def rows(table, **equal):
        return connection.execute(select(table).filter_by(**equal)).mappings().all()

    (run,) = rows(schema.runs, project="many", name=name)
    (comparison,) = rows(schema.comparisons, candidate_pk=run["pk"])
    return {
        schema.runs: [run],
        schema.tags: rows(schema.tags, run_pk=run["pk"]),
        schema.comparisons: [comparison],
        schema.reports: rows(schema.reports, comparison_pk=comparison["pk"]),
        schema.culprits: rows(schema.culprits, comparison_pk=comparison["pk"]),
    }


def copied(tables, index):
    new = dict.fromkeys(("pk", "run_pk", "candidate_pk", "comparison_pk"), 1_000_000 + index)
    new |= {"id": uuid.uuid4().hex, "name": f"run-{index}", "started_at": 1e9 + index}
    return {
        table: [{key: new.get(key, value) for key, value in row.items()} for row in rows]
        for table, rows in tables.items()
    }


def median_seconds(server, paths):
    times = []
    for path in paths:
        started = time.perf_counter()
        server.http.get(path)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


if __name__ == "__main__":
    main(None)
