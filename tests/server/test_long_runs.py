"""Runs that never end: windows of time, trimming, and comparing a stretch at a time."""

import socket
import subprocess
import time
from dataclasses import replace
from datetime import datetime, timezone

import numpy as np
import pytest
from sqlalchemy import func, select, update

from layerdiff_core.events import TokenTexts
from layerdiff_core.format.codec import encode_frame
from layerdiff_server.jobs import stretches
from layerdiff_server.store.db import schema
from layerdiff_server.store.retention import retention
from layerdiff_server.store.runs.frames import StoredRun
from tests.server.harness import check
from tests.support.servers import send_frames
from tests.support.synthetic import synthetic_frames, traffic

NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc).timestamp()
SMALL = {"modules": 3, "tokens": 16, "per_frame": 16}


def live_frames(count, faults=None):
    """One request a minute from noon on, all with the baseline's prompt."""
    frames = list(traffic("live", count, faults or {}, **SMALL))
    for frame in frames:
        frame.passes[0].time = NOON + 60 * frame.seq
    return frames


def with_baseline(api):
    api.record("base", **SMALL)
    api.ok("PUT", "baseline", {"run": "base"})


def blamed(report):
    return [culprit["module"] for culprit in report["culprits"]]


def stored(api):
    return [item["seq"] for item in api.ok("GET", "runs/live/frames")["items"]]


def change_runs(api, **values):
    with api.store.db.write() as connection:
        connection.execute(update(schema.runs).values(**values))


def test_a_window_chooses_passes_even_within_a_frame(api):
    with_baseline(api)
    frames = live_frames(6, {3: "layers.1"})
    frames[5].passes[0].rows["nan"][-1] = 1
    frames[5].events.append(check("layers.2"))
    frames[2].passes += frames[3].passes
    frames[3].passes = []
    send_frames(api, frames)

    def during(route, since=None, until=None, **query):
        times = {"since": since, "until": until}
        query |= {key: f"2026-03-01T12:0{at}:00Z" for key, at in times.items() if at is not None}
        return api.ok("GET", route, **query)

    assert during("compare", until=3, candidate="live")["verdict"] == "identical"
    assert during("compare", 4, 5, candidate="live")["verdict"] == "identical"
    faulty = during("compare", 3, 4, candidate="live")
    assert blamed(faulty) == ["layers.1"]
    assert (faulty["coverage"]["losses"], faulty["differences"]) == ([], [])
    assert "from 2026-03-01 12:03:00 UTC and before" in faulty["notes"][0]
    empty = during("compare", 9, candidate="live")
    assert (empty["verdict"], "has no passes from" in empty["summary"]) == ("inconclusive", True)
    for route in ("runs/live/health", "runs/live/checks"):
        assert [during(route, until=5)["total"], during(route, 5)["total"]] == [0, 1]

    job = api.ok("POST", "comparisons", {"candidate": "live", "until": "2026-03-01T12:03:00"})
    assert (job["state"], job["verdict"]) == ("done", "identical")
    assert api.ok("GET", "runs/live")["verdict"] is None  # no window's verdict is the run's
    backwards = {"candidate": "live", "since": "2026-03-02", "until": "2026-03-01"}
    assert "Swap" in api.refused(422, "GET", "compare", **backwards)


def test_a_frame_lost_inside_a_window_still_counts(sqlite_api):
    with_baseline(sqlite_api)
    frames = live_frames(6)
    send_frames(sqlite_api, frames[:3] + frames[4:])
    lost = [
        sqlite_api.ok("GET", "compare", candidate="live", since=NOON + 60 * minute)["coverage"]
        for minute in (1, 3, 5)
    ]
    assert [coverage["frames_lost"] for coverage in lost] == [1, 1, 0]


def test_passes_with_no_time_go_by_their_arrival(sqlite_api):
    sqlite_api.record("base")
    sqlite_api.record("again")
    pair, hour_ago = {"baseline": "base", "candidate": "again"}, time.time() - 3600
    assert sqlite_api.ok("GET", "compare", since=hour_ago, **pair)["verdict"] == "identical"
    assert sqlite_api.ok("GET", "compare", until=hour_ago, **pair)["verdict"] == "inconclusive"


def test_trimming_keeps_the_description_the_controls_and_the_evidence(api):
    with_baseline(api)
    frames = live_frames(12, {2: "layers.1"})
    frames[1].events.append(TokenTexts(texts={1: "one"}))
    frames[4].events.append(check("layers.0"))
    frames[5].events.append(check("layers.0"))
    frames[6].passes[0].rows["nan"][-1] = 1
    send_frames(api, frames[:4])
    api.catch_up()
    send_frames(api, frames[4:10])
    api.ok("PUT", "runs/live/control", {"include": "layers.*"})

    assert api.ok("POST", "prune", {"max_bytes": 0, "dry_run": True})["trimmed"]
    assert stored(api) == list(range(10))
    pruned = api.ok("POST", "prune", {"max_bytes": 0})
    assert (pruned["runs"], [run["name"] for run in pruned["trimmed"]]) == ([], ["live"])
    assert stored(api) == [0, 2, 4, 6]
    assert api.ok("POST", "prune", {"max_bytes": 0})["trimmed"] == []
    assert api.post("/api/v1/frames", content=encode_frame(frames[0])).json()["duplicate"]
    assert api.post("/api/v1/frames", content=encode_frame(frames[9])).json()["duplicate"]
    send_frames(api, frames[10:])

    run, sizes = api.ok("GET", "runs/live"), api.ok("GET", "runs/live/frames")["items"]
    assert (run["trimmed"], run["frames"], run["nonfinite"]) == (True, 12, ["layers.2"])
    assert run["bytes"] == sum(item["bytes"] for item in sizes)
    assert api.ok("GET", "runs/live/control")["include"] == "layers.*"

    exported = api.get("/api/v1/runs/live/export").content
    api.ok("DELETE", "runs/live")  # so that nothing but its frames can tell
    api.post("/api/v1/import", content=exported).raise_for_status()
    report = api.ok("GET", "compare", candidate="live")
    assert blamed(report)[0] == "layers.1"
    assert (report["coverage"]["losses"], report["differences"]) == ([], [])
    assert "Retention has removed" in report["notes"][0]
    assert api.ok("GET", "runs/live/health")["items"][0]["module"] == "layers.2"
    assert api.ok("GET", "runs/live/checks")["calls"]["failed"] == 1


def test_the_oldest_data_goes_first_whichever_run_it_is_in(sqlite_api):
    api, frames = sqlite_api, live_frames(6)
    send_frames(api, frames[:3])
    api.record("finished", **SMALL)
    send_frames(api, frames[3:])
    size = len(encode_frame(frames[1]))
    total = sum(run["bytes"] for run in api.ok("GET", "runs")["items"])
    api.ok("POST", "prune", {"max_bytes": total - int(2.5 * size)})
    assert (api.names(), stored(api)) == (["finished", "live"], [0, 3, 4, 5])
    api.ok("POST", "prune", {"max_bytes": total - int(4.5 * size)})
    assert (api.names(), stored(api)) == (["live"], [0, 4, 5])


@pytest.mark.parametrize("sign_of_life", ["paused", "polling", None])
def test_age_deletes_a_silent_run_only_if_its_agents_are_gone(sqlite_api, sign_of_life):
    api = sqlite_api
    send_frames(api, live_frames(3))
    change_runs(api, updated_at=time.time() - 2 * retention.SILENCE_SECONDS)
    if sign_of_life == "paused":
        api.ok("PUT", "runs/live/control", {"enabled": False})
    if sign_of_life == "polling":
        api.ok("GET", "runs/live/control")
    api.ok("POST", "prune", {"max_age_seconds": 0})
    assert api.names() == (["live"] if sign_of_life else [])
    if sign_of_life:
        assert stored(api) == [0]
        api.ok("PUT", "runs/live/control", {"enabled": True})


def test_a_long_run_is_judged_a_stretch_at_a_time(api, monkeypatch):
    def tile_count():
        with api.store.db.read() as connection:
            return connection.scalar(select(func.count()).where(schema.tiles.c.part == "head"))

    def reading(self, key, first=None):
        read.add(key.seq)
        return read_frame(self, key, first)

    read, read_frame = set(), StoredRun.read_frame
    monkeypatch.setattr(stretches, "STRETCH_TOKENS", 3 * 17)
    monkeypatch.setattr(StoredRun, "read_frame", reading)
    with_baseline(api)
    frames = live_frames(16, {7: "layers.1"})
    send_frames(api, frames[:7])
    assert api.ok("GET", "compare", candidate="live")["verdict"] == "identical"
    send_frames(api, frames[7:14])
    api.ok("GET", "compare", candidate="live")

    read.clear()
    api.services._runner._kept.clear()  # as after a restart
    send_frames(api, frames[14:])
    report = api.ok("GET", "compare", candidate="live")
    assert read == {0, 7, 12, 13, 14, 15}  # the description, the evidence and two stretches
    assert (blamed(report), report["coverage"]["losses"], tile_count()) == (["layers.1"], [], 1)
    assert "from 2026-03-01 12:15:00 UTC" in report["notes"][0]

    change_runs(api, updated_at=0)
    whole = api.ok("GET", "compare", candidate="live")
    assert (blamed(whole), whole["notes"]) == (["layers.1"], [])
    assert whole["layers"][0]["tokens"] == 16 * 16


@pytest.mark.parametrize(
    ("mishap", "verdict"), [("loss", "inconclusive"), ("other prompts", "identical")]
)
def test_an_earlier_stretch_counts_in_the_verdict(sqlite_api, monkeypatch, mishap, verdict):
    monkeypatch.setattr(stretches, "STRETCH_TOKENS", 3 * 17)
    with_baseline(sqlite_api)
    frames = live_frames(11)
    if mishap == "loss":
        del frames[1]
    for frame in frames[3:] if mishap == "other prompts" else ():
        tokens = frame.passes[0].tokens = frame.passes[0].tokens.copy()
        tokens["name"] += np.uint64(1)
    send_frames(sqlite_api, frames)
    report = sqlite_api.ok("GET", "compare", candidate="live")
    assert (report["verdict"], report["summary"].count("Earlier in the run")) == (verdict, 1)


def test_a_doubt_outlives_its_stretch_and_its_frames(sqlite_api, monkeypatch):
    monkeypatch.setattr(stretches, "STRETCH_TOKENS", 3 * 17)
    with_baseline(sqlite_api)
    frames = live_frames(11)
    frames[1].passes[0].context = {"raised": "KeyboardInterrupt"}
    send_frames(sqlite_api, frames)
    report = sqlite_api.ok("GET", "compare", candidate="live")
    assert (report["verdict"], codes(report, "doubt")) == ("inconclusive", ["raised"])

    monkeypatch.setattr(stretches, "STRETCH_TOKENS", 10_000)
    frames = [
        replace(frame, run=frame.run.model_copy(update={"name": "cut"})) for frame in live_frames(6)
    ]
    frames[1].passes[0].context = {"raised": "KeyboardInterrupt"}
    send_frames(sqlite_api, frames[:5])
    assert sqlite_api.ok("GET", "compare", candidate="cut")["verdict"] == "inconclusive"
    sqlite_api.ok("DELETE", "runs/live")
    sqlite_api.ok("POST", "prune", {"max_bytes": 0})
    send_frames(sqlite_api, frames[5:])
    assert 1 not in [item["seq"] for item in sqlite_api.ok("GET", "runs/cut/frames")["items"]]
    assert codes(sqlite_api.ok("GET", "compare", candidate="cut"), "doubt") == ["raised"]


def codes(report, kind):
    return [reason["code"] for reason in report["reasons"] if reason["kind"] == kind]


def test_a_request_is_missing_only_if_no_stretch_has_it(sqlite_api, monkeypatch):
    monkeypatch.setattr(stretches, "STRETCH_TOKENS", 3 * 17)

    def with_other_prompt(frame):
        tokens = frame.passes[0].tokens = frame.passes[0].tokens.copy()
        tokens["name"] += np.uint64(1)
        tokens["previous"][1:] += np.uint64(1)

    baseline = list(traffic("base", 2, {}, **SMALL))
    with_other_prompt(baseline[1])
    send_frames(sqlite_api, baseline)
    for others, verdict in (([], "inconclusive"), ([1], "identical")):
        frames = live_frames(11)
        for seq in others:
            with_other_prompt(frames[seq])
            frames[seq].passes[0].rows = baseline[1].passes[0].rows
        send_frames(sqlite_api, frames)
        report = sqlite_api.ok("GET", "compare", baseline="base", candidate=frames[0].run.id)
        assert report["verdict"] == verdict, report["summary"]


def test_a_pass_that_waits_for_requests_ends_with_the_process(api):
    api.record("base")
    api.ok("PUT", "baseline", {"run": "base"})
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        own = {"host": socket.gethostname(), "pid": process.pid}
        frames = list(synthetic_frames("live"))[:2]
        send_frames(api, [replace(f, stream=f.stream.model_copy(update=own)) for f in frames])
        report = api.ok("GET", "compare", candidate="live")
        assert (report["verdict"], codes(report, "no_data")) == ("identical", ["requests_missing"])
    api.catch_up()
    assert api.ok("GET", "runs/live")["verdict"] == "inconclusive"
    assert codes(api.ok("GET", "compare", candidate="live"), "doubt") == ["requests_missing"]
