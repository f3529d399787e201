import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from tests.support import tiny_models as tiny
from tests.support.servers import Server, wait_for

SYSTEM, PATH = tiny.ids(8), "model.layers.1.mlp.down_proj"


def serve(sizes):
    seeds = itertools.count(1)

    @torch.no_grad()
    def work(model):
        for size in sizes:
            model(
                torch.cat([torch.cat([SYSTEM, tiny.ids(5, next(seeds))], 1) for _ in range(size)])
            )

    return work


def spoiled(when, dtype=torch.bfloat16):
    model, calls = tiny.llama().to(dtype), itertools.count()
    tiny.alter(model, PATH, lambda out: out * 1.5 if when(next(calls), len(out)) else out)
    return model


@pytest.fixture
def audit(layerdiff):
    def run(*words):
        outcome = layerdiff("audit", "live", "--json", *words)
        assert outcome.out, outcome.err
        return outcome.code, json.loads(outcome.out)

    return run


def test_the_copy_that_is_outvoted_is_named(record, audit):
    record("live", spoiled(lambda call, _: call == 0), serve([1, 1, 1]))
    code, report = audit()
    (culprit,) = report["culprits"]
    assert (code, culprit["module"], culprit["trigger"]) == (1, PATH, None)
    assert culprit["requests"] == ["step 0, sequence 0"] and "outvoted" in culprit["signs"]


def test_of_two_copies_neither_is_called_right(record, audit):
    record("live", spoiled(lambda call, _: call == 0), serve([1, 1]))
    (culprit,) = audit()[1]["culprits"]
    assert culprit["requests_affected"] == 2 and "outvoted" not in culprit["signs"]


def test_with_no_copies_there_is_no_verdict(record, audit):
    record("live", tiny.llama(), serve([1]))
    assert audit()[0] == 3
    record("live", tiny.llama(), serve([1, 1]))
    assert (audit()[0], audit("--since", "2100-01-01")[0]) == (0, 3)


def test_a_trigger_is_named_and_chance_is_not(record, audit, layerdiff):
    work = serve([1, 2, 12, 3, 4, 8, 14, 2, 5, 1])
    record("base", spoiled(lambda *_: False), work)
    record("live", spoiled(lambda _, size: size > 10), work)
    compared = json.loads(layerdiff("compare", "base", "live", "--json").out)
    for report in (audit()[1], compared):
        (culprit,) = report["culprits"]
        assert culprit["trigger"].startswith("Only in batches of more than 8:")
        assert culprit["requests_affected"] == 26
    record("live", spoiled(lambda call, _: call in (3, 8)), work)
    assert audit()[1]["culprits"][0]["trigger"] is None


def test_rounding_that_varies_is_a_finding_and_no_regression(record, audit):
    model = tiny.llama()
    tiny.alter(model, PATH, lambda out: out * (1 + 2e-7 * (len(out) > 1)))
    record("live", model, serve([1, 4, 1]))
    code, report = audit()
    assert code == 0 and any(
        PATH in v["modules"] and v["kind"] == "batch" for v in report["variations"]
    )
    code, report = audit("--bitwise")
    assert code == 1 and PATH in [culprit["module"] for culprit in report["culprits"]]


def test_a_reference_finds_what_every_copy_shares(record, audit, layerdiff, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "model")
    record("live", spoiled(lambda *_: False), serve([2, 3]))
    assert audit("--reference", "model")[0] == 0
    record("live", spoiled(lambda *_: True), serve([2, 3]))
    assert audit()[0] == 0
    code, report = audit("--reference", "model")
    assert (code, [culprit["module"] for culprit in report["culprits"]]) == (1, [PATH])
    (item,) = json.loads(layerdiff("regressions", "--json", "--module", "*.down_proj").out)["items"]
    assert [finding["source"] for finding in item["audit_findings"]] == ["reference"]


def test_followers_share_a_run_and_a_finding_is_announced_once(
    record, audit, tmp_path, monkeypatch
):
    posts = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    tiny.llama().save_pretrained(tmp_path / "model")
    with Server(tmp_path / "server") as server, HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        server.http.put("/api/v1/webhook", json={"url": f"http://127.0.0.1:{hook.server_port}"})
        record("live", spoiled(lambda *_: True), serve([2, 3]))
        assert audit("--reference", "model", "--follow", "--share", "100%")[0] == 1
        wait_for(lambda: posts)
        assert server.http.post("/api/v1/runs/live/slices", json={}).json()["has_ended"]
        assert audit("--reference", "model")[0] == 1
        metrics = server.http.get("/metrics").text
        assert "layerdiff_audit_findings 1.0" in metrics and len(posts) == 1
        assert posts[0]["regression"]["culprits"][0]["module"] == PATH
        hook.shutdown()


def test_replay_calibrates_its_own_floor(record, layerdiff, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "model")
    record("live", spoiled(lambda *_: False), serve([2, 3]))
    assert layerdiff("replay", "live", "--model", "model", "--calibrate").code == 0
    report = json.loads(layerdiff("compare", "live-replay", "live", "--json").out)
    assert (report["verdict"], report["floor"]["runs"]) == ("within_noise", ["live-replay-noise"])
