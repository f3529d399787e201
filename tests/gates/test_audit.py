import itertools
import json
import threading
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from layerdiff import dumper
from layerdiff_client import Client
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


def test_a_follower_tells_of_other_bits_and_ends_when_its_run_is_deleted(
    record, layerdiff, monkeypatch
):
    model, calls = tiny.llama(), itertools.count()
    tiny.alter(model, PATH, lambda out: out * (1 + 2**-23 * next(calls)))
    told = []

    def delete_the_run(line):
        told.append(line)
        assert len(told) == 1, told
        with Client() as client:
            client.delete("live")

    def follow_while_live(model):
        serve([1, 1])(model)
        dumper.flush()
        return layerdiff("audit", "live", "--bitwise", "--follow")

    monkeypatch.setattr("layerdiff_cli.verbs.audit.notify", delete_the_run)
    monkeypatch.setattr("layerdiff_cli.verbs.audit._IDLE_SECONDS", 0)
    outcome = record("live", model, follow_while_live)
    assert outcome.code == 2 and "No run named" in outcome.err, outcome.err
    assert told[0].startswith(f"Found: {PATH}")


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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "sizes", [(1, 16, 4, 32, 2, 12, 8, 24) * 2, (1, 3, 8, 2, 12, 5, 1, 16, 4, 9, 6, 7)]
)
def test_large_batches_are_named_though_they_bring_most_copies(record, audit, sizes):
    prompts = torch.cat([tiny.ids(10, seed) for seed in range(32)])
    draw = torch.Generator().manual_seed(0)
    batches = [prompts[torch.randperm(32, generator=draw)[:size]] for size in sizes]
    record(
        "live", spoiled(lambda _, size: size > 10), torch.no_grad()(lambda m: [*map(m, batches)])
    )
    (culprit,) = audit()[1]["culprits"]
    assert culprit["trigger"].startswith(f"Only in batches of more than {8 + (9 in sizes)}:")
    assert all(sizes[int(name.split()[1][:-1])] > 10 for name in culprit["requests"])
    assert "plainest_schedule" in culprit["signs"] and "standard" in culprit["explanation"]


def test_later_chunks_are_named_though_most_requests_are_chunked(record, audit):
    prompt = tiny.ids(20)

    @torch.no_grad()
    def work(model):
        for sizes in [[20], [8, 12], [8, 12], [8, 12], [20], [8, 12], [8, 12], [8, 12]]:
            tiny.in_chunks(model, prompt, sizes)

    model = tiny.llama()
    tiny.alter(model, PATH, lambda out: out * 1.5 if out.shape[1] == 12 else out)
    record("live", model, work)
    (culprit,) = audit()[1]["culprits"]
    assert culprit["trigger"].startswith("Only in a later chunk:")
    assert culprit["requests_affected"] == 6


def test_a_fault_at_one_batch_size_is_named(record, audit):
    record("live", spoiled(lambda _, size: size == 4), serve([4, 8, 2, 6, 4, 3, 4, 7, 5, 9]))
    (culprit,) = audit()[1]["culprits"]
    assert culprit["trigger"].startswith("Only in batches of 4:")
    assert culprit["requests_affected"] == 12


@pytest.mark.slow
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


def test_another_layer_of_the_same_role_is_a_finding_of_its_own(record, audit, layerdiff, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "model")
    model, other = spoiled(lambda _, size: size == 2), PATH.replace(".1.", ".2.")
    tiny.alter(model, other, lambda out: out * 1.5 if len(out) == 3 else out)
    record("live", model, serve([2, 3]))
    assert audit("--reference", "model")[0] == 1
    (item,) = json.loads(layerdiff("regressions", "--json").out)["items"]
    found = [each for each in item["audit_findings"] if each["source"] == "reference"]
    assert {each["culprit"]["module"] for each in found} == {PATH, other}


@pytest.mark.slow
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


@pytest.mark.slow
def test_replay_calibrates_its_own_floor(record, layerdiff, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "model")
    record("live", spoiled(lambda *_: False), serve([2, 3]))
    assert layerdiff("replay", "live", "--model", "model", "--calibrate").code == 0
    report = json.loads(layerdiff("compare", "live-replay", "live", "--json").out)
    assert (report["verdict"], report["floor"]["runs"]) == ("within_noise", ["live-replay-noise"])


def test_a_reference_that_differs_before_the_recorded_modules_is_a_fault(
    record, audit, tmp_path, monkeypatch
):
    tiny.llama().save_pretrained(tmp_path / "model")
    for is_spoiled in (False, True):
        with monkeypatch.context() as patch:
            patch.setenv("LAYERDIFF_INCLUDE", "lm_head")
            record("live", spoiled(lambda *_, bad=is_spoiled: bad, torch.float32), serve([1]))
        assert audit("--reference", "model")[0] == is_spoiled


@pytest.mark.slow
def test_what_a_follower_found_stays_in_every_later_audit(record, audit, layerdiff, tmp_path):
    def work(model):
        serve([2])(model)
        dumper.flush()
        between = datetime.now(timezone.utc).isoformat()
        model(tiny.ids(12, seed=9))
        return between

    tiny.llama().save_pretrained(tmp_path / "model")
    between = record("live", spoiled(lambda call, _: call == 0), work)
    follow = "--reference", "model", "--follow", "--share", "100%"
    assert audit(*follow, "--until", between)[0] == 1
    for words in (follow, ()):
        code, report = audit(*words)
        assert (code, [culprit["module"] for culprit in report["culprits"]]) == (1, [PATH])
    assert audit("--reference", "model", "--since", between)[0] == 0


def test_the_gates_of_the_project_hold_for_audits(record, audit, layerdiff, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "model")
    record("live", spoiled(lambda *_: False), serve([1, 1]))
    assert layerdiff("project", "--max-logprob-diff", "1e-5").code == 0
    code, report = audit()
    assert (code, [gate["status"] for gate in report["gates"]]) == (0, ["passed"])
    for words in (("--reference", "model"), ()):
        code, report = audit(*words)
        assert (code, [gate["status"] for gate in report["gates"]]) == (1, ["failed"])
    assert layerdiff("project", "--max-logprob-diff", "0.5").code == 0 == audit()[0]


def test_health_passes_only_on_rows_and_fails_on_a_pass_that_raised(record, layerdiff):
    def work(model):
        model(SYSTEM)
        with pytest.raises(IndexError):
            model(SYSTEM + 10**6)

    record("live", tiny.llama(), serve([1]))
    assert layerdiff("health", "live").code == 0
    assert layerdiff("health", "live", "--since", "2100-01-01").code == 3
    record("live", tiny.llama(), work)
    outcome = layerdiff("health", "live")
    assert (outcome.code, "raised IndexError" in outcome.out) == (1, True)
    assert layerdiff("audit", "live").code == layerdiff("regressions").code == 1
    assert json.loads(layerdiff("runs", "--json").out)["items"][0]["standing"] == "regression"
