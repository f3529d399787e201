import json
import time
from xml.etree import ElementTree

import numpy as np
import pytest
from sqlalchemy import func, select, update

from layerdiff_analysis.comparison import Comparison
from layerdiff_server.api.web.dependencies import Context
from layerdiff_server.jobs.runner import Runner
from layerdiff_server.store.access.tokens import Identity
from layerdiff_server.store.comparisons import queue
from layerdiff_server.store.db import schema
from layerdiff_server.store.runs.frames import StoredRun
from tests.support.servers import send_frames, wait_for
from tests.support.synthetic import MemoryRun, synthetic_frames


def pairing(api, baseline="base", candidate="bad"):
    return Context(api.services, Identity(frozenset()), None).pairing(baseline, candidate)


def compare(api, baseline="base", candidate="bad", **query):
    return api.ok("GET", "compare", baseline=baseline, candidate=candidate, **query)


def change_comparisons(api, **values):
    with api.store.db.write() as connection:
        connection.execute(update(schema.comparisons).values(**values))


@pytest.fixture
def reads(monkeypatch):
    """The (run, sequence number) of each frame that is read from the store."""
    seen, read_frame = [], StoredRun.read_frame

    def recording(self, key, first=None):
        seen.append((self.run.name, key.seq))
        return read_frame(self, key, first)

    monkeypatch.setattr(StoredRun, "read_frame", recording)
    return seen


def test_the_stored_report_and_tiles_are_those_of_the_analysis(api):
    runs = [list(synthetic_frames("base")), list(synthetic_frames("bad", fault="layers.2"))]
    for frames in runs:
        send_frames(api, frames)
    direct = Comparison(*map(MemoryRun, runs))
    tiles = list(direct.advance())

    report = compare(api)
    assert report == json.loads(direct.report().model_dump_json())
    assert [culprit["module"] for culprit in report["culprits"]] == ["layers.2"]
    stored = list(api.services.comparer.stored(pairing(api)).tiles(["rel_l2"]))
    assert len(stored) == len(tiles) > 0
    assert api.services.comparer.stored(pairing(api)).plane(0, "state") == tiles[0].state.tobytes()
    for ours, theirs in zip(stored, tiles, strict=True):
        assert (ours.modules, list(ours.metrics)) == (theirs.modules, ["rel_l2"])
        assert ours.columns.tobytes() == theirs.columns.tobytes()
        np.testing.assert_array_equal(ours.state, theirs.state)
        np.testing.assert_array_equal(ours.metrics["rel_l2"], theirs.metrics["rel_l2"])


def test_the_report_comes_in_four_formats(sqlite_api):
    sqlite_api.record("base")
    sqlite_api.record("bad", fault="layers.2")
    for name, media_type in [("markdown", "text/markdown"), ("csv", "text/csv"), ("junit", "xml")]:
        response = sqlite_api.get(f"/api/v1/compare?baseline=base&candidate=bad&format={name}")
        assert media_type in response.headers["content-type"]
        assert "layers.2" in response.text
    assert ElementTree.fromstring(response.content).find(".//failure") is not None
    assert "no baseline" in sqlite_api.refused(409, "GET", "compare", candidate="bad")
    sqlite_api.refused(422, "GET", "compare", baseline="base", candidate="bad", options='{"x": 1}')


def test_a_result_is_reused_until_an_input_an_option_or_the_analysis_changes(api, reads):
    base = list(synthetic_frames("base"))
    send_frames(api, base[:2])
    api.record("bad", fault="layers.2")
    assert compare(api)["coverage"]["tokens_compared"] == 16
    reads.clear()
    compare(api)
    assert not reads

    send_frames(api, base[2:])
    assert compare(api)["coverage"]["tokens_compared"] == 24
    assert compare(api, options='{"limits": {"*": 10}}')["verdict"] == "within_noise"
    assert compare(api)["verdict"] == "regression"
    reads.clear()
    change_comparisons(api, analysis_version=0)
    compare(api)
    assert reads


def test_a_growing_run_is_compared_from_where_it_was(api, reads):
    api.record("base", tokens=64)
    api.ok("PUT", "baseline", {"run": "base"})
    frames = list(synthetic_frames("bad", tokens=64, fault="layers.2"))
    send_frames(api, frames[:6])
    api.catch_up()
    reads.clear()
    send_frames(api, frames[6:])
    assert api.ok("GET", "regressions")["items"][0]["pending"]
    api.catch_up()

    assert {seq for name, seq in reads if name == "bad"} == {6, 7}
    stored = api.services.comparer.stored(pairing(api))
    assert stored.fresh
    assert stored.report().coverage.tokens_compared == 64
    positions = np.concatenate([tile.columns["position"] for tile in stored.tiles([])])
    assert positions.tolist() == list(range(64))


def test_a_growing_run_is_left_to_its_worker_unless_that_is_late(api):
    api.record("base")
    frames = list(synthetic_frames("bad"))
    send_frames(api, frames[:1])
    compare(api)
    pk, _ = queue.request(api.store, pairing(api))
    change_comparisons(api, due_at=time.time() - 0.1)
    assert queue.claim(api.store, warm_here=[]) is None
    assert queue.claim(api.store, warm_here=[pk])
    change_comparisons(api, due_at=time.time() - 60, lease_until=0)
    assert queue.claim(api.store, warm_here=[])


def test_a_job_is_queued_then_done(api):
    api.record("base")
    api.record("bad", fault="layers.2")
    body = {"baseline": "base", "candidate": "bad"}
    job = api.ok("POST", "comparisons", body)
    assert (job["state"], job["progress"]) == ("queued", 0)
    api.refused(409, "GET", f"comparisons/{job['id']}/report")

    api.services.start_worker()
    wait_for(lambda: api.ok("GET", f"comparisons/{job['id']}")["state"] == "done")
    assert api.ok("GET", f"comparisons/{job['id']}/report") == compare(api)
    again = api.ok("POST", "comparisons", body)
    assert (again["state"], again["verdict"]) == ("done", "regression")
    api.ok("DELETE", "runs/bad")
    api.refused(404, "GET", f"comparisons/{job['id']}")


def test_a_worker_that_lost_its_lease_writes_nothing(api):
    api.record("base")
    api.record("bad", fault="layers.2")
    queue.request(api.store, pairing(api))
    stalled = queue.claim(api.store)
    assert queue.claim(api.store) is None
    change_comparisons(api, lease_until=time.time() - 1)
    successor = queue.claim(api.store)

    runner = Runner(api.store, api.services.metrics)
    runner.run(stalled)
    with api.store.db.read() as connection:
        assert connection.scalar(select(func.count()).select_from(schema.tiles)) == 0
    assert api.services.comparer.stored(pairing(api)) is None
    runner.run(successor)
    assert api.services.comparer.stored(pairing(api)).report().verdict == "regression"
    assert queue.queued_count(api.store) == 0


def test_a_comparison_that_fails_is_inconclusive_and_can_be_retried(api):
    api.record("base")
    api.record("bad", tokens=8)
    api.ok("PUT", "baseline", {"run": "base"})
    with api.store.db.write() as connection:
        rows = connection.execute(select(schema.frames.c.run_pk, schema.frames.c.data)).all()
        run_pk, intact = max(rows)
        damage = update(schema.frames).where(schema.frames.c.run_pk == run_pk)
        connection.execute(damage.values(data=intact[:-1]))
    api.catch_up()
    counts = api.ok("GET", "regressions")
    assert (counts["pending"], counts["inconclusive"], counts["passed"]) == (0, 1, 0)
    assert "damaged" in api.refused(500, "GET", "compare", candidate="bad")

    with api.store.db.write() as connection:
        connection.execute(damage.values(data=intact))
    assert compare(api)["verdict"] == "identical"
