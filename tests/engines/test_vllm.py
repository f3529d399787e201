"""`vllm serve` as it starts by default, compiled, against Hugging Face. CI runs this file.

VLLM_VENVS lists the environments that `install-vllm` made.
"""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from layerdiff.engines.patches import VLLM
from layerdiff_core.records import TokenFlag
from tests.engines.serving import (
    WAVES,
    assert_passes,
    blamed,
    compare,
    complete,
    engine_findings,
    passes_of,
    patch_fault,
    positions_by_request,
    replay,
    served,
    vllm_cache,
    vllm_serve,
)

pytestmark = pytest.mark.engines

CHUNK = BLOCK = 32
FAULTS = {
    "spoiled_weight": "model.layers.1.mlp.down_proj",
    "wrong_scale": "model.layers.1.self_attn",
}
CHANGES = {"renamed_batch_field": "", "sharded_logits": ""} | FAULTS


def send(http, model):
    """One request at a time, so that two servers form the same batches."""
    prompts = [prompt for wave in WAVES for prompt in wave]
    return [complete(http, model, each, 6, logprobs=5, ignore_eos=True) for each in prompts]


@pytest.fixture(scope="module")
def server(venv, store, tiny):
    """The answers with and without the agent. Each change has a run, and the last is healthy."""
    run, model = f"{venv.name}-serve", tiny("qwen3")
    command = vllm_serve(venv, model, "--max-num-seqs", 4, "--block-size", BLOCK)
    command += ["--max-num-batched-tokens", CHUNK]
    cache = vllm_cache(venv, store)

    def without_agent():
        with served(command, store, f"{run}-plain", LAYERDIFF_ENABLE="0", **cache) as http:
            return send(http, model)

    controlled = [*command, "--worker-extension-cls", "vllm_controls.Controls"]
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(without_agent)
        with served(controlled, store, run, VLLM_SERVER_DEV_MODE="1", **cache) as http:

            def begin(name, change=""):
                body = {"method": "begin_run", "args": [f"{run}-{name}", change]}
                http.post("/collective_rpc", json=body).raise_for_status()
                http.post("/reset_prefix_cache").raise_for_status()

            answers = send(http, model)
            for how, path in CHANGES.items():
                begin(how, f"{how}:{path}")
                send(http, model)
            begin("last")
            last = list(pool.map(lambda prompt: complete(http, model, prompt, 6), WAVES[0]))
    return SimpleNamespace(
        run=run, baseline=replay(store, run), plain=plain.result(), answers=answers, last=last
    )


@pytest.mark.parametrize("number", range(len(VLLM.patches)), ids=lambda n: VLLM.patches[n].name)
def test_each_patch_fits_the_installed_engine(venv, number):
    assert patch_fault(venv, "VLLM", number) == ""


def test_the_doctor_knows_the_release(venv, store):
    assert [each["level"] for each in engine_findings(venv, store, "vLLM")] == ["ok"]


def test_the_agent_changes_no_log_probability(server):
    recorded, plain = (
        [each["choices"][0]["logprobs"] for each in answers]
        for answers in (server.answers, server.plain)
    )
    assert [len(each["top_logprobs"]) for each in recorded] == [6] * 4
    assert recorded == plain


def assert_all_fed(passes, answers, cached):
    fed = positions_by_request(passes)
    assert len(fed) == len(answers)
    for answer, first in zip(answers, cached, strict=True):
        [steps] = [steps for request, steps in fed.items() if request.startswith(answer["id"])]
        last = answer["usage"]["total_tokens"] - 1
        assert [position for step in steps for position in step] == list(range(first, last))
    assert max(len(recorded.tokens) for recorded in passes) == CHUNK
    assert not any((recorded.tokens["flags"] & TokenFlag.ANONYMOUS).any() for recorded in passes)


def test_every_chunk_and_decode_step_is_compared_and_passes(store, server):
    assert_all_fed(passes_of(store, server.run), server.answers, cached=[0, 0, 0, BLOCK])
    report = compare(store, server.baseline, server.run)
    assert_passes(report)
    compared = {layer.module.rpartition(".")[2] for layer in report.layers}
    assert compared == {"qkv_proj", "o_proj", "gate_up_proj", "down_proj", "logits_processor"}


def test_requests_that_share_steps_survive_sigterm(store, server):
    passes = passes_of(store, f"{server.run}-last")
    assert_all_fed(passes, server.last, cached=[0, 0, 0])
    assert max(len(recorded.requests) for recorded in passes) > 1


@pytest.mark.parametrize("how", FAULTS)
def test_a_fault_is_named(store, server, how):
    assert blamed(compare(store, server.baseline, f"{server.run}-{how}")) == [FAULTS[how]]


@pytest.mark.parametrize(
    ("how", "loss"),
    [
        ("renamed_batch_field", "only the first chunk of each prompt"),
        ("sharded_logits", "--enable-batch-sharded-sampling"),
    ],
)
def test_what_goes_unseen_blocks_a_pass_and_costs_no_layer(store, server, how, loss):
    report = compare(store, server.baseline, f"{server.run}-{how}")
    assert (report.verdict, report.culprits) == ("inconclusive", [])
    [unseen] = report.coverage.unseen
    assert loss in unseen
    assert sum(layer.module.endswith("_proj") for layer in report.layers) == 8
    has_logits = any(layer.module == "logits_processor" for layer in report.layers)
    assert has_logits == (how != "sharded_logits")
