"""Real vLLM at full size, on two ranks, isolated and audited."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.engines.serving import HERE, MODEL, compare, environment, replay, run_to_end
from tests.engines.test_vllm import OTHER_PROMPTS, check_default_mode, digest, offline, venv  # noqa: F401
from tests.support.postgres import Postgres
from tests.support.servers import Server

pytestmark = pytest.mark.sweep

IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def report_of(words, store, **variables):
    command = [sys.executable, "-m", "layerdiff_client", *map(str, words), "--json"]
    env = environment(store, "unused", LAYERDIFF_ENABLE="0", **variables)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout, done.stderr[-3000:]
    report = json.loads(done.stdout)
    return report, [culprit["module"] for culprit in report["culprits"]]


def test_the_default_mode_at_full_size(venv, store, zoo_ids):  # noqa: F811
    check_default_mode(venv, store, MODEL, 30, zoo_ids)


def test_tensor_parallelism(venv, store, tiny_model, zoo_ids):  # noqa: F811
    prompts, options = [zoo_ids, *OTHER_PROMPTS], {"tensor_parallel_size": 2}
    _, plain = offline(
        venv, store, "tp-plain", tiny_model, prompts, variables={"LAYERDIFF_ENABLE": "0"}, **options
    )
    run, recorded = offline(venv, store, "tp", tiny_model, prompts, **options)
    assert digest(plain) == digest(recorded)
    report = compare(store, replay(store, run), run)
    assert (report.verdict, report.coverage.unseen) == ("within_noise", [])
    assert any("shard" in layer.matched for layer in report.layers)


def test_isolate_names_noise_in_every_layer(venv, store, zoo_ids):  # noqa: F811
    options = {"dtype": "bfloat16", "kernel_config": {"enable_jit_warmup": False}}
    served = [venv / "bin/python", HERE / "vllm_offline.py", MODEL, json.dumps([zoo_ids[:48]])]
    served += ["--noise", 0.03, "--options", json.dumps(options | {"enforce_eager": True})]
    plain = [sys.executable, HERE.parent / "zoo/run.py", "--dtype=bfloat16", "--schedule=greedy"]
    words = ["isolate", "--baseline-command", shlex.join(map(str, plain))]
    words += ["--candidate-command", shlex.join(map(str, served))]
    report, blamed = report_of(words, store, **IN_PROCESS)
    assert blamed == [f"model.layers.{n}.mlp.down_proj" for n in range(30)], report["summary"]


def test_live_traffic_is_audited(venv, store, tiny_model, tmp_path):  # noqa: F811
    with (
        Postgres() as postgres,
        Server(tmp_path / "server", env={"LAYERDIFF_DATABASE_URL": postgres.new_url()}) as server,
    ):
        command = [venv / "bin/python", HERE / "vllm_traffic.py", tiny_model, 2000]
        cache = str(store.parent / venv.name)
        run_to_end(command, store, "healthy", VLLM_CACHE_ROOT=cache, **IN_PROCESS, **server.env)

        def audit(*words):
            report, blamed = report_of(["audit", *words], store, **server.env)
            print(words, report["summary"], [each["trigger"] for each in report["culprits"]])
            return report, blamed

        reference = ("--reference", tiny_model, "--sample", "5%")
        for words in ((), reference):
            assert audit("healthy", *words)[0]["verdict"] in ("identical", "within_noise")
        report, blamed = audit("large-batches")
        assert blamed == ["model.layers.1.self_attn"]
        assert report["culprits"][0]["trigger"].startswith("Only in batches of more than 10")
        assert audit("always", *reference)[1] == ["model.layers.1.mlp.down_proj"]
