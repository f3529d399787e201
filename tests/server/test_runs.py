from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from layerdiff_core.format import spool
from layerdiff_core.format.codec import encode_frame
from tests.server.harness import check
from tests.support.servers import send_frames
from tests.support.synthetic import synthetic_frames

ODD_NAMES = ["team/a/health", "50%2F50", "a b?c#d&e", "..", "../../etc", "x'); --", "名前 🙂", "_%"]


def in_path(name):
    return quote(name, safe="").replace(".", "%2E")


def test_a_frame_is_stored_once_however_often_and_late_it_comes(api):
    frames = list(synthetic_frames("run", tags=("a", "b")))
    sent = [encode_frame(frame) for frame in reversed(frames)] * 4
    with ThreadPoolExecutor(8) as pool:
        receipts = list(
            pool.map(lambda data: api.post("/api/v1/frames", content=data).json(), sent)
        )

    assert sum(not receipt["duplicate"] for receipt in receipts) == 3
    (run,) = api.ok("GET", "runs")["items"]
    assert (run["frames"], run["tokens"], run["tags"]) == (3, 24, ["a", "b"])
    assert (run["state"], run["model"], run["bytes"]) == (
        "finished",
        "Chain",
        sum(map(len, sent[:3])),
    )
    for frame, entry in zip(frames, api.ok("GET", "runs/run/frames")["items"], strict=True):
        stored = api.get(f"/api/v1/runs/run/frames/{entry['stream']}/{entry['seq']}")
        assert stored.content == encode_frame(frame)


def test_a_frame_that_clashes_is_refused_and_not_acknowledged(api):
    frame = next(synthetic_frames("run"))
    send_frames(api, [frame])
    frame.events.append(check("layers.0"))
    assert api.post("/api/v1/frames", content=encode_frame(frame)).status_code == 409
    frame.seq, frame.run = 1, frame.run.model_copy(update={"project": "other"})
    assert api.post("/api/v1/frames", content=encode_frame(frame)).status_code == 409
    run = api.ok("GET", "runs/run")
    assert (run["frames"], run["failed_checks"], run["state"]) == (1, 0, "live")


def test_a_name_means_the_newest_and_older_runs_stay_reachable(api):
    old, new = api.record("nightly"), api.record("nightly")
    elsewhere = api.record("nightly", project="other")
    assert api.ok("GET", "runs/nightly")["id"] == new
    assert api.ok("GET", f"runs/{old}")["id"] == api.ok("GET", f"runs/{old[:8]}")["id"] == old
    assert api.ok("GET", "runs/nightly", project="other")["id"] == elsewhere
    api.refused(404, "GET", f"runs/{elsewhere}", project="default")
    assert 'Closest: "nightly"' in api.refused(404, "GET", "runs/nihgtly")
    projects = api.ok("GET", "projects")["items"]
    assert projects == [{"name": "default", "runs": 2}, {"name": "other", "runs": 1}]


def test_any_text_can_name_a_run(api):
    for name in ODD_NAMES:
        run_id = api.record(name, tokens=4, tags=(name,))
        assert api.ok("GET", f"runs/{in_path(name)}")["id"] == run_id
        assert api.ok("GET", f"runs/{in_path(name)}/frames")["total"] == 1
        assert api.names(tag=name) == api.names(name=name) == [name]
    assert api.names(search="_%") == ["_%"]
    assert api.get("/api/v1/runs/a%00b").status_code == 400


def test_the_list_is_paged_and_filtered(api):
    for index in range(5):
        api.record(f"Run-{index}", tokens=4, tags=("all", "odd") if index % 2 else ("all",))
    page = api.ok("GET", "runs", limit=2, offset=1)
    assert ([run["name"] for run in page["items"]], page["total"]) == (["Run-3", "Run-2"], 5)
    assert api.names(tag=["all", "odd"]) == api.names(search="ODD") == ["Run-3", "Run-1"]
    assert api.ok("PATCH", "runs/Run-3", {"tags": ["new", "new"]})["tags"] == ["new"]
    assert api.names(tag="odd") == ["Run-1"]
    assert "limit" in api.refused(422, "GET", "runs", limit=1001)


def test_a_baseline_or_noise_run_cannot_be_deleted(api):
    for name in ("base", "noise", "other"):
        api.record(name)
    api.ok("PUT", "baseline", {"run": "base"})
    api.ok("PUT", "settings", {"noise": "noise"})
    api.catch_up()
    for name in ("base", "noise"):
        assert "Choose another" in api.refused(409, "DELETE", f"runs/{name}")
    api.ok("DELETE", "runs/other")
    api.ok("DELETE", "baseline")
    api.ok("DELETE", "runs/base")
    assert api.names() == ["noise"]


def test_control_merges_changes_and_reaches_an_agent_with_no_server(api):
    run_id = api.record("live")
    api.ok("PUT", "runs/live/control", {"enabled": False, "include": "*.mlp"})
    control = api.ok("PUT", "runs/live/control", {"enabled": None, "steps": "1-5"})
    assert (control["enabled"], control["include"], control["steps"]) == (None, "*.mlp", "1-5")
    assert api.ok("GET", f"runs/{run_id}/control") == control
    copy = spool.control_path(api.store.directory, run_id)
    assert '"*.mlp"' in copy.read_text()
    api.ok("DELETE", "runs/live")
    assert not copy.exists()


@pytest.mark.parametrize(
    "change", [{"steps": "soon"}, {"include": "a&"}, {"filter": "open('f')"}, {"inclde": "*"}]
)
def test_a_bad_control_is_refused(sqlite_api, change):
    sqlite_api.record("live")
    sqlite_api.refused(422, "PUT", "runs/live/control", change)
    assert set(sqlite_api.ok("GET", "runs/live/control").values()) == {None}
