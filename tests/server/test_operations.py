import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import func, select, update

from layerdiff_core.format.archive import read_archive, write_archive
from layerdiff_core.format.codec import encode_frame
from layerdiff_server.jobs import announcer
from layerdiff_server.store.db import schema
from layerdiff_server.store.retention import retention
from tests.server.harness import check
from tests.support.servers import send_frames
from tests.support.synthetic import synthetic_frames

DAY = 86_400


def change(api, table, *where, **values):
    with api.store.db.write() as connection:
        connection.execute(update(table).where(*where).values(**values))


def count(api, table):
    with api.store.db.read() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def pruned(api, **policy):
    return [run["name"] for run in api.ok("POST", "prune", policy)["runs"]]


def test_retention_removes_the_oldest_but_never_a_baseline(api):
    for age, name in [(50, "base"), (45, "noise"), (40, "old"), (20, "middle"), (0, "new")]:
        api.record(name)
        change(api, schema.runs, schema.runs.c.name == name, updated_at=time.time() - age * DAY)
    api.ok("PUT", "baseline", {"run": "base"})
    api.ok("PUT", "settings", {"noise": "noise"})
    api.catch_up()

    assert pruned(api, max_bytes=0, dry_run=True) == ["old", "middle", "new"]
    assert pruned(api, max_bytes=0, project="other") == []
    by_age = api.ok("POST", "prune", {"max_age_seconds": 30 * DAY})
    assert [run["name"] for run in by_age["runs"]] == ["old"]
    assert pruned(api, max_bytes=by_age["bytes_kept"]) == []
    assert pruned(api, max_bytes=by_age["bytes_kept"] - 1) == ["middle"]
    assert pruned(api, max_bytes=0) == ["new"]
    assert api.names() == ["noise", "base"]
    assert (count(api, schema.frames), count(api, schema.reports)) == (6, 1)
    api.refused(422, "POST", "prune", {})


def test_deleting_a_run_gives_its_disk_space_back(sqlite_api):
    sqlite_api.record("large", modules=100, tokens=256, per_frame=64)
    file = sqlite_api.store.directory / "layerdiff.db"
    sqlite_api.store.db.release_space()
    before = file.stat().st_size
    sqlite_api.ok("DELETE", "runs/large")
    assert file.stat().st_size < before / 3


def test_only_one_off_comparisons_expire(api):
    api.record("base")
    api.record("run")
    api.ok("PUT", "baseline", {"run": "base"})
    api.catch_up()
    api.ok("GET", "compare", baseline="run", candidate="base")
    retention.sweep(api.store)
    assert count(api, schema.comparisons) == 2
    change(api, schema.comparisons, computed_at=time.time() - 8 * DAY)
    retention.sweep(api.store)
    assert count(api, schema.comparisons) == api.ok("GET", "regressions")["passed"] == 1


def test_an_exported_run_imports_as_it_was(api):
    frames = list(synthetic_frames("run", project="lab"))
    send_frames(api, frames)
    before = api.ok("PATCH", "runs/run", {"tags": ["kept"]}, project="lab")
    file = api.get("/api/v1/runs/run/export?project=lab").content
    assert list(read_archive(io.BytesIO(file))[1]) == [encode_frame(frame) for frame in frames]
    assert api.post("/api/v1/import?project=other", content=file).status_code == 409
    api.ok("DELETE", "runs/run", project="lab")

    for _ in range(2):
        after = api.post("/api/v1/import", content=iter([file[:100], file[100:]])).json()
        assert after | {"updated_at": 0} == before | {"updated_at": 0}
    api.ok("DELETE", "runs/run", project="lab")
    api.post("/api/v1/import?project=default&name=renamed", content=file)
    layers = api.ok("GET", "compare", baseline="renamed", candidate="renamed")["layers"]
    assert {layer["identical"] for layer in layers} == {True}


def test_a_damaged_export_leaves_nothing(api):
    frames = list(synthetic_frames("run"))
    encoded = [encode_frame(frame) for frame in frames]
    frames[0].events.clear()

    def file(*parts):
        return b"".join(write_archive(frames[0].run, parts))

    for data, words in [
        (file(*encoded)[:-8], "cut short"),
        (file(*encoded) + b"x", "after its end"),
        (file(*encoded, encoded[0][:-1]), "damaged"),
        (file(*encoded, encode_frame(next(synthetic_frames("other")))), "another run"),
        (file(*encoded, encode_frame(frames[0])), "other content"),
        (file(), "no frames"),
        (b"LDRN\x02\0\0\0", "Upgrade"),
        (b"", "not an exported run"),
    ]:
        response = api.post("/api/v1/import", content=data)
        assert response.is_client_error and words in response.json()["detail"]
        assert api.names() == []


@pytest.fixture
def hook():
    """A receiver that answers with `statuses` in turn, then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            receiver.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(receiver.statuses.pop(0) if receiver.statuses else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.bodies, receiver.statuses = [], []
        receiver.url = f"http://127.0.0.1:{receiver.server_port}/secret-path"
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        yield receiver
        receiver.shutdown()


def test_the_webhook_announces_each_regressed_run_once_and_retries(api, hook, caplog, monkeypatch):
    def deliver():
        api.catch_up()
        while announcer.deliver_next(api.store):
            pass
        return [body["regression"]["run"] for body in hook.bodies]

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    api.refused(422, "PUT", "webhook", {"url": "not a url"})
    api.ok("PUT", "webhook", {"url": hook.url})
    api.record("base")
    api.record("good")
    api.ok("PUT", "baseline", {"run": "base"})
    frames = list(synthetic_frames("<!channel>", fault="layers.2"))
    send_frames(api, frames[:2])
    hook.statuses.append(500)
    assert deliver() == ["<!channel>"]
    assert "status 500" in caplog.text and "secret-path" not in caplog.text

    change(api, schema.announcements, due_at=0)
    assert deliver() == ["<!channel>"] * 2
    assert hook.bodies[1]["regression"]["culprits"][0]["module"] == "layers.2"
    assert "<" not in hook.bodies[1]["text"]
    send_frames(api, frames[2:])
    api.ok("GET", "compare", baseline="<!channel>", candidate="good")
    api.record("checked", events=[check("mlp")])
    assert deliver() == ["<!channel>"] * 2 + ["checked"]


def test_prometheus_counts_frames_jobs_and_requests_without_names(sqlite_api):
    frames = list(synthetic_frames("private-name"))
    send_frames(sqlite_api, [*frames, frames[0]])
    sqlite_api.ok("GET", "runs/private-name")
    sqlite_api.ok("POST", "comparisons", dict.fromkeys(["baseline", "candidate"], "private-name"))
    text = sqlite_api.get("/metrics").text
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["layerdiff_frames_total", "stored"] == 3
    assert samples["layerdiff_frames_total", "duplicate"] == 1
    assert samples["layerdiff_rows_total",] == 24 * 7
    assert samples["layerdiff_comparisons_queued",] == 1
    assert samples["layerdiff_request_seconds_count", "GET", "/api/v1/runs/{run}", "200"] == 1
    assert "private-name" not in text
