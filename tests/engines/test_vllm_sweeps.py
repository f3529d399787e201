"""Real vLLM at full size, isolated and audited."""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.engines.serving import (
    HERE,
    MODEL,
    WAVES,
    assert_passes,
    blamed,
    compare,
    complete,
    digest,
    environment,
    offline,
    replay,
    run_to_end,
    served,
    vllm_serve,
)
from tests.support.postgres import Postgres
from tests.support.servers import Server

pytestmark = pytest.mark.sweep


def report_of(words, store, **variables):
    command = [sys.executable, "-m", "layerdiff_client", *map(str, words), "--json"]
    env = environment(store, "unused", LAYERDIFF_ENABLE="0", **variables)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout, done.stderr[-3000:]
    report = json.loads(done.stdout)
    return report, [culprit["module"] for culprit in report["culprits"]]


@pytest.fixture(scope="module")
def traffic(venv, store, zoo_ids):
    """The run of a server that got three requests at once, then one with a cached prefix."""
    run = f"{venv.name}-serve"
    command = vllm_serve(venv, MODEL, "--enforce-eager", "--dtype", "float32")
    command += ["--max-num-seqs", 4, "--enable-prefix-caching"]
    command += ["--max-num-batched-tokens", 32, "--block-size", 32]
    with served(command, store, run) as http, ThreadPoolExecutor() as pool:
        prompts = [zoo_ids, *WAVES[0][1:]]
        answers = list(pool.map(lambda prompt: complete(http, MODEL, prompt, 6), prompts))
        answers.append(complete(http, MODEL, [*zoo_ids[:40], 30, 31, 32], 3))
    return run, answers


def test_float32_beside_other_requests_is_within_noise(store, traffic, zoo_ids):
    report = compare(store, "zoo", traffic[0])
    assert (report.verdict, report.culprits) == ("within_noise", [])
    assert report.coverage.tokens_compared >= len(zoo_ids)
    compared = {layer.module.rpartition(".")[2] for layer in report.layers}
    assert compared >= {"qkv_proj", "gate_up_proj", "down_proj", "input_layernorm", "29"}
    assert report.output.top1_agreement == 1
    assert report.coverage.unseen == []


def test_replay_covers_all_of_the_traffic(store, traffic):
    baseline = replay(store, traffic[0])
    report = compare(store, baseline, traffic[0])
    assert_passes(report)


def test_the_default_mode_at_full_size(venv, store, zoo_ids):
    start = partial(offline, venv, store, waves=[[zoo_ids, *WAVES[0][1:]]])
    faults = {"spoiled_weight": "model.layers.15.mlp.down_proj"}
    faults |= {"wrong_scale": "model.layers.15.self_attn"}
    _, plain = start("full-plain", MODEL, variables={"LAYERDIFF_ENABLE": "0"})
    run, recorded = start("full", MODEL, *(f"--change={how}:{at}" for how, at in faults.items()))
    assert digest(plain) == digest(recorded)
    baseline = replay(store, run)
    assert_passes(compare(store, baseline, run))
    for how, path in faults.items():
        assert blamed(compare(store, baseline, f"{run}-{how}:{path}")) == [path]


def test_isolate_names_noise_in_every_layer(venv, store, zoo_ids):
    engine = [venv / "bin/python", HERE / "vllm_offline.py", MODEL, json.dumps([[zoo_ids[:48]]])]
    engine += ["--from-start=noise_in_every:down_proj", '--options={"enforce_eager": true}']
    plain = [sys.executable, HERE.parent / "zoo/run.py", "--dtype=bfloat16", "--schedule=greedy"]
    words = ["isolate", "--baseline-command", shlex.join(map(str, plain))]
    words += ["--candidate-command", shlex.join(map(str, engine))]
    report, named = report_of(words, store)
    assert named == [f"model.layers.{n}.mlp.down_proj" for n in range(30)], report["summary"]


def test_live_traffic_is_audited(venv, store, tiny_model, tmp_path):
    with (
        Postgres() as postgres,
        Server(tmp_path / "server", env={"LAYERDIFF_DATABASE_URL": postgres.new_url()}) as server,
    ):
        command = [venv / "bin/python", HERE / "vllm_traffic.py", tiny_model, 2000]
        cache = str(store.parent / venv.name)
        run_to_end(command, store, "healthy", VLLM_CACHE_ROOT=cache, **server.env)

        def audit(*words):
            report, named = report_of(["audit", *words], store, **server.env)
            print(words, report["summary"], [each["trigger"] for each in report["culprits"]])
            return report, named

        reference = ("--reference", tiny_model, "--sample", "5%")
        for words in ((), reference):
            assert audit("healthy", *words)[0]["verdict"] in ("identical", "within_noise")
        report, named = audit("large-batches")
        assert named == ["model.layers.1.self_attn"]
        assert report["culprits"][0]["trigger"].startswith("Only in batches of more than 10")
        assert audit("always", *reference)[1] == ["model.layers.1.mlp.down_proj"]
