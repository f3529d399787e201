"""Real vLLM against Hugging Face. VLLM_VENVS lists the environments that `install-vllm` made."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from layerdiff_core.records import TokenFlag
from tests.engines.serving import (
    HERE,
    MODEL,
    compare,
    complete,
    passes_of,
    positions_by_request,
    replay,
    run_to_end,
    served,
)
from tests.support.requirements import missing

pytestmark = pytest.mark.engines

VENVS = [Path(path) for path in os.environ.get("VLLM_VENVS", "").split(os.pathsep) if path]
CHUNK = BLOCK = 32
OTHER_PROMPTS = [list(range(300, 340)), [504, 3575, 282]]


@pytest.fixture(scope="module", params=VENVS or [None], ids=lambda venv: getattr(venv, "name", ""))
def venv(request):
    if request.param is None:
        missing("vLLM", "Run tests/engines/install-vllm VENV, and set VLLM_VENVS=VENV.")
    return request.param


@pytest.fixture(scope="module")
def traffic(venv, store, zoo_ids):
    """The run of a server that got three requests at once, then one with a cached prefix."""
    run = f"{venv.name}-serve"
    command = [venv / "bin/vllm", "serve", MODEL, "--enforce-eager", "--dtype", "float32"]
    command += ["--max-model-len", 256, "--max-num-seqs", 4, "--enable-prefix-caching"]
    command += ["--max-num-batched-tokens", CHUNK, "--block-size", BLOCK]
    with served(command, store, run) as http, ThreadPoolExecutor() as pool:
        prompts = [zoo_ids, *OTHER_PROMPTS]
        answers = list(pool.map(lambda prompt: complete(http, MODEL, prompt, 6), prompts))
        answers.append(complete(http, MODEL, [*zoo_ids[:40], 30, 31, 32], 3))
    return run, answers


def offline(venv, store, name, model, prompts, faults=(), variables=None, **options):
    """Returns the run's name, and what the engine printed."""
    run = f"{venv.name}-{name}"
    # With or without the agent, 0.35's warm-up refuses kernels that Triton only interprets.
    options |= {"dtype": "bfloat16", "kernel_config": {"enable_jit_warmup": False}}
    command = [venv / "bin/python", HERE / "vllm_offline.py", model, json.dumps(prompts)]
    command += ["--options", json.dumps(options), *(f"--fault={fault}" for fault in faults)]
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(variables or {})}
    return run, run_to_end(
        command, store, run, VLLM_CACHE_ROOT=str(store.parent / venv.name), **variables
    )


def test_float32_beside_other_requests_is_within_noise(store, traffic, zoo_ids):
    report = compare(store, "zoo", traffic[0])
    assert (report.verdict, report.culprits) == ("within_noise", [])
    assert report.coverage.tokens_compared >= len(zoo_ids)
    compared = {layer.module.rpartition(".")[2] for layer in report.layers}
    assert compared >= {"qkv_proj", "gate_up_proj", "down_proj", "input_layernorm", "29"}
    assert report.output.top1_agreement == 1
    assert report.coverage.unseen == []


def test_every_request_survives_sigterm_and_nothing_else_is_recorded(store, traffic):
    run, answers = traffic
    passes = passes_of(store, run)
    fed = positions_by_request(passes)
    assert len(fed) == len(answers)
    for answer, cached in zip(answers, [0, 0, 0, BLOCK], strict=True):
        [steps] = [steps for request, steps in fed.items() if request.startswith(answer["id"])]
        last_fed = answer["usage"]["total_tokens"] - 1
        assert [position for step in steps for position in step] == list(range(cached, last_fed))
    assert max(len(recorded.requests) for recorded in passes) > 1
    assert max(len(recorded.tokens) for recorded in passes) == CHUNK
    assert not any((recorded.tokens["flags"] & TokenFlag.ANONYMOUS).any() for recorded in passes)


def test_replay_covers_all_of_the_traffic(store, traffic):
    baseline = replay(store, traffic[0])
    steps = positions_by_request(passes_of(store, traffic[0])).values()
    assert len(passes_of(store, baseline)) == sum(map(len, steps))
    report = compare(store, baseline, traffic[0])
    assert report.verdict == "within_noise"
    assert report.coverage.tokens_candidate_only == report.coverage.tokens_baseline_only == 0


def digest(output):
    return re.search(r"^digest (\w+)", output, re.MULTILINE)[1]


def test_the_default_mode_keeps_its_bits_and_has_its_faults_named(venv, store, tiny_model, zoo_ids):
    check_default_mode(venv, store, tiny_model, 2, zoo_ids)


def check_default_mode(venv, store, model, layers, zoo_ids):
    faults = [f"model.layers.{layers // 2}.{name}" for name in ("mlp.down_proj", "self_attn")]
    start = partial(offline, venv, store, model=model, prompts=[zoo_ids, *OTHER_PROMPTS])
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(start, "plain", variables={"LAYERDIFF_ENABLE": "0"})
        _, cold = start("cold")
    run, warm = start("warm", faults=faults)
    assert digest(plain.result()[1]) == digest(cold) == digest(warm)
    assert "Directly load AOT compilation" in warm

    report = compare(store, replay(store, run), run)
    assert (report.verdict, report.coverage.unseen) == ("within_noise", [])
    assert len(report.layers) > 4 * layers
    assert report.coverage.tokens_candidate_only == 0
    for fault in faults:
        faulty = f"{run}-{fault}"
        assert [each.module for each in compare(store, replay(store, faulty), faulty).culprits] == [
            fault
        ]
