"""`check --url` on real vLLM. One server takes every planted fault in turn."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerdiff_cli import main
from tests.engines.serving import HERE, client_of, complete, served
from tests.engines.tiny import save_tiny

# One check takes 90 CPU s where vLLM's kernels are interpreted. CI checks transformers serve.
pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def server(venv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    model, switch = save_tiny(folder / "model"), folder / "fault"
    switch.touch()
    command = [venv / "bin/vllm", "serve", model, "--enforce-eager", "--block-size", 32]
    command += ["--max-num-seqs", 24, "--max-num-batched-tokens", 192]
    command += ["--distributed-executor-backend", "uni"]
    command += ["--kernel-config", '{"enable_jit_warmup": false}']
    command += ["--worker-extension-cls", "vllm_faults.Extension"]
    variables = {"PLANTED_FAULT": str(switch), "PYTHONPATH": str(HERE / "planted")}
    with served(command, folder / "store", "live", LAYERDIFF_SAMPLE="1%", **variables) as http:
        yield http, folder


@pytest.fixture
def check(server, monkeypatch, capsys):
    http, folder = server
    monkeypatch.setenv("LAYERDIFF_DIR", str(folder / "store"))

    def run(fault, seed):
        (folder / "fault").write_text(fault)
        code = main(["check", "--json", "--url", str(http.base_url), "--seed", str(seed)])
        shown = capsys.readouterr()
        assert shown.out, shown.err
        return code, json.loads(shown.out)

    return run


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_engine_passes(check, seed):
    code, report = check("", seed)
    assert (code, report["verdict"]) == (0, "within_noise"), report["summary"]
    seen = {each["name"]: each["tokens"] for each in report["conditions"]}
    assert seen["batch_of_16"] > 0 == seen["batch_of_32"]  # it was sent 33, and takes 24
    assert seen["mixed_prefill_decode"] and seen["reused_slot_after_cancel"]


@pytest.mark.parametrize(
    ("seed", "fault", "module", "condition"),
    [
        (10, "cache_hit", "layers.0.self_attn", "cache_hit"),
        (11, "large_batch", "layers.1.mlp.down_proj", "batch_of_16"),
        (12, "later_chunk", "layers.0.self_attn", "later_chunk"),
        (13, "long_context", "layers.0.self_attn", "long_context_256"),
        (14, "reused_slot", "layers.0.self_attn", "reused_slot_after_cancel"),
    ],
)
def test_a_fault_is_named_with_its_condition(check, seed, fault, module, condition):
    code, report = check(fault, seed)
    assert code == 1, report["summary"]
    assert [(c["module"], c["condition"]) for c in report["culprits"]] == [
        (f"model.{module}", condition)
    ]
    command = report["reproduction"]["command"]
    answers = subprocess.run(["sh", "-c", command], capture_output=True, text=True, timeout=300)
    assert answers.stdout.count('"choices"') >= len(command.splitlines()), answers


@pytest.mark.parametrize(
    ("seed", "fault", "reason", "condition"),
    [(20, "sampler", "greedy_token", "batch_of_4"), (21, "logprobs", "logprob", None)],
)
def test_a_samplers_fault_is_named(check, seed, fault, reason, condition):
    code, report = check(fault, seed)
    faults = {r["code"]: r["facts"]["condition"] for r in report["reasons"] if r["kind"] == "fault"}
    assert (code, report["culprits"], faults[reason]) == (1, [], condition)


def test_a_paused_server_with_other_clients_is_left_as_it_was(server, check):
    http, folder = server
    model = str(folder / "model")
    complete(http, model, "the first request makes the run", 2)
    time.sleep(2)
    with client_of(folder / "store") as client:
        before = client.control("live", enabled=False, exclude="*.mlp.*")
    with ThreadPoolExecutor(1) as pool:
        running = [True]

        def other_client():
            while running:
                complete(http, model, [300, 301, 302, 303, 304, 305], 6)
                time.sleep(0.3)

        other = pool.submit(other_client)
        try:
            code, report = check("", 30)
        finally:
            running.clear()
        other.result()
    assert (code, report["coverage"]["tokens_candidate_only"]) == (0, 0), report["summary"]
    assert "model.layers.0.mlp.down_proj" in [layer["module"] for layer in report["layers"]]
    with client_of(folder / "store") as client:
        assert client.control("live") == before
        passes = [item for frame in client.frames("check") for item in frame.passes]
    assert not any(item.tokens["id"][:3].tolist() == [300, 301, 302] for item in passes)
