"""What people turn on in vLLM, compiled and eager: a healthy run passes, and a fault is named."""

from functools import partial

import pytest

from tests.engines.serving import (
    PROMPT,
    WAVES,
    assert_passes,
    blamed,
    client_of,
    compare,
    digest,
    offline,
    passes_of,
    positions_by_request,
    replay,
)
from tests.engines.tiny import save_adapter

pytestmark = pytest.mark.engines

DOWN = "model.layers.1.mlp.down_proj"
PLAIN = {"LAYERDIFF_ENABLE": "0"}


@pytest.fixture(params=["compiled", "eager"])
def mode(request):
    return request.param


@pytest.fixture
def check(venv, store, mode, request):
    """Runs the engine healthy, then with a weight spoiled. Returns the first run and the output."""

    def run_both(model, path, *flags, named=None, **options):
        name, change = f"{request.function.__name__[5:25]}-{model.name}-{mode}", "spoiled_weight:"
        flags += (f"--change={change}{path}",)
        options["enforce_eager"] = mode == "eager"
        run, output = offline(venv, store, name, model, *flags, **options)
        baseline = replay(store, run)
        assert_passes(report := compare(store, baseline, run))
        assert any("norm" in layer.module.lower() for layer in report.layers) == (mode == "eager")
        assert blamed(compare(store, baseline, f"{run}-{change}{path}")) == [named or path]
        return run, output

    return run_both


def weights_of(store, run):
    with client_of(store) as client:
        events = [event for frame in client.frames(run) for event in frame.events]
    return {k: v.hash for each in events if each.kind == "model" for k, v in each.weights.items()}


def test_chunks_cached_prefixes_and_sleep(check, store, tiny):
    options = {"max_num_batched_tokens": 32, "block_size": 32}
    options["worker_cls"] = "vllm_controls.SleepingWorker"
    run, output = check(tiny("qwen3"), DOWN, "--sleep", "--change=weights_read_late", **options)
    steps = list(positions_by_request(passes_of(store, run)).values())
    assert steps[0][1][0] == 32 and len(steps[0][1]) > 1

    assert "entered the pool weights" in output
    assert "reserved the stage in the pools []" in output
    late = weights_of(store, f"{run}-weights_read_late")
    assert DOWN + ".weight" in late
    assert late.items() <= weights_of(store, run).items()


def test_two_adapters_in_one_batch(check, store, tiny, mode, tmp_path):
    model = tiny("qwen3")
    adapters = [
        save_adapter(tmp_path / "sql", model, 1, ["q_proj", "v_proj", "down_proj"]),
        save_adapter(tmp_path / "chat", model, 2, "all-linear"),
    ]
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    if mode == "compiled":
        options["worker_cls"] = "vllm_controls.CompilingLoraWorker"
    run, _ = check(model, DOWN, *(f"--adapter={each}" for each in adapters), **options)
    assert len(passes_of(store, run)[0].requests) == 3


def test_ngram_speculation(check, store, tiny):
    drafts = {"num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    waves = [[[5, 6, 7, 8] * 6, PROMPT[:30] * 2, list(range(1, 200))]]
    config = {"method": "ngram", **drafts}
    run, _ = check(tiny("qwen3"), DOWN, waves=waves, speculative_config=config)
    requests = positions_by_request(passes_of(store, run)).values()
    fed = [[position for step in steps for position in step] for steps in requests]
    assert any(len(set(each)) < len(each) for each in fed), "no draft was rejected"


@pytest.mark.parametrize(
    ("family", "block"), [("mixtral", "block_sparse_moe"), ("qwen3_moe", "mlp")]
)
def test_experts(check, tiny, family, block, mode, request):
    if (family, mode) == ("qwen3_moe", "eager"):
        reason = "5% noise in fused experts stays below their limit in bfloat16"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    experts = f"model.layers.0.{block}.experts"
    worker = "vllm_controls.OpaqueExpertsWorker"
    check(tiny(family), f"{experts}.routed_experts", named=experts, worker_cls=worker)


def test_an_embedding_model(check, tiny):
    check(tiny("bert"), "model.encoder.layer.1.output.dense", runner="pooling")


def test_tensor_parallelism(check, tiny):
    check(tiny("qwen3"), DOWN, waves=WAVES[:1], tensor_parallel_size=2)


def test_every_suspect_is_named_where_a_probe_would_block_a_fusion(venv, store, tiny):
    path = "model.layers.0.self_attn.o_proj"
    options = {"tensor_parallel_size": 2, "worker_cls": "vllm_controls.FusingWorker"}
    flag = f"--change=ruined_weight:{path}"
    run, _ = offline(venv, store, "fusing", tiny("qwen3"), flag, waves=WAVES[:1], **options)
    baseline = replay(store, run)
    assert_passes(compare(store, baseline, run))
    [culprit] = compare(store, baseline, f"{run}-ruined_weight:{path}").culprits
    assert culprit.suspects == [path, "model.layers.0.post_attention_layernorm"]


def test_stock_and_probed_graphs_share_a_cache_and_keep_their_bits(venv, store, tiny):
    start = partial(offline, venv, store, model=tiny("qwen3"), max_num_seqs=3)
    _, plain = start("stock", variables=PLAIN)
    _, cold = start("cold")
    # Only vLLM's plugin can attach the agent to this one.
    run, warm = offline(
        venv, store, "warm", tiny("qwen3"), "--enable-late", variables=PLAIN, max_num_seqs=3
    )
    assert digest(plain) == digest(cold) == digest(warm)
    assert "Directly load AOT compilation" not in cold
    assert "Directly load AOT compilation" in warm
    assert_passes(report := compare(store, replay(store, run), run))
    assert len(report.layers) == 9


def test_probes_that_fail_cost_no_logits_and_block_a_pass(venv, store, tiny):
    worker = "vllm_controls.UnprobedWorker"
    run, _ = offline(venv, store, "unprobed", tiny("qwen3"), max_num_seqs=3, worker_cls=worker)
    report = compare(store, replay(store, run), run)
    steps = 8 * sum(map(len, WAVES))  # each request has 8 tokens, and each of those its logits
    assert (report.verdict, report.coverage.tokens_compared) == ("inconclusive", steps)
    [unseen] = report.coverage.unseen
    assert "so layers that vLLM compiles are not recorded" in unseen
