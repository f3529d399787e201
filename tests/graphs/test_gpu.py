"""What only a real GPU can show."""

import sys

import pytest
import torch
import transformers as hf

from layerdiff import dumper
from layerdiff.kernels import Batch, fingerprint
from layerdiff.kernels.gpu.triton_trial import KERNELS
from layerdiff_cli.diagnosis import diagnose_gpu
from layerdiff_client import Client
from tests.graphs.test_replays import TinyForCausalLM, assert_quiet, hashes, texts
from tests.kernels.reference import as_array, assert_rows, finish
from tests.support.recorded import reset_agent
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.parametrize("graphs", ["cuda"], indirect=True)


@pytest.mark.parametrize("variables", [{}, {"SAMPLE": "50%"}, {"STEPS": "0"}, {"PASS_TOKENS": 5}])
def test_a_replay_neither_waits_nor_takes_memory(graphs, record, variables):
    model, ids = TinyForCausalLM("cuda"), texts("cuda")[0]

    def work():
        model(ids)
        dumper.flush()
        with graphs.capture() as graph:
            model(ids)
        reserved = torch.cuda.memory_reserved()
        torch.cuda._sleep(4_000_000_000)
        for _ in range(5):
            graph.replay()
        assert not torch.cuda.current_stream().query()
        assert torch.cuda.memory_reserved() == reserved

    assert_quiet(record(work, model, **variables))


def compiled_steps(model, inputs):
    torch.compiler.reset()
    step = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    return [step(ids).clone() for ids in inputs]


@pytest.mark.parametrize("inside_function", [False, True])
def test_reduce_overhead_keeps_its_bits_and_its_graphs(graphs, record, inside_function):
    model, inputs, seen = TinyForCausalLM("cuda"), texts("cuda", 5), []
    target = (lambda ids: model(ids)) if inside_function else model
    reset_agent()
    plain = compiled_steps(target, inputs)
    eager = record(lambda: list(map(model, inputs)), model)
    run = record(lambda: seen.extend(compiled_steps(target, inputs)), model)
    assert_same_tensors(plain, seen)
    assert [bool(item.schedule) for item in run.passes] == [False, True, True, True, True]
    assert hashes(run, "layers.0.up").keys() == hashes(eager, "layers.0.up").keys()
    assert_quiet(run)
    with Client() as client:
        assert client.compare("run-0", "run-1").verdict in ("within_noise", "identical")


@pytest.mark.parametrize("variables", [{"SAMPLE": "50%"}, {"PASS_TOKENS": 5}, {"FULL": "*.up"}])
def test_a_pass_that_ends_inside_a_warm_up_leaves_nothing_in_its_pool(graphs, record, variables):
    model, inputs, seen = TinyForCausalLM("cuda"), texts("cuda", 4), []
    reset_agent()
    plain = compiled_steps(lambda ids: model(ids), inputs)

    def work():
        seen.extend(compiled_steps(lambda ids: model(ids), inputs))

    assert len(record(work, model, **variables).passes) > 1
    assert len(seen) == 4
    assert_same_tensors(plain, seen)


def test_generate_with_a_static_cache(graphs, record):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=500, eos_token_id=None)
    model, seen = hf.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval(), []

    def generate(**options):
        torch.compiler.reset()
        vars(model).pop("_compiled_call", None)
        options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        seen.append(
            torch.stack(model.generate(texts("cuda")[0], max_new_tokens=6, **options).logits)
        )

    reset_agent()
    generate(cache_implementation="static")
    record(generate, model)
    run = record(lambda: generate(cache_implementation="static"), model)
    assert torch.equal(seen[0], seen[2])
    assert [item.tokens["position"][0] for item in run.passes] == [0, 6, 7, 8, 9, 10]
    assert (
        run.passes[-1].schedule.graph and run.calls("model.layers.1.mlp.down_proj")[-1][0].step == 5
    )
    assert_quiet(run)
    with Client() as client:
        report = client.compare("run-0", "run-1")
    assert (report.culprits, report.coverage.tokens_compared > 24) == ([], True)


@pytest.mark.parametrize("shape", [(3,), (700, 1001), (4096, 1984)])
def test_a_weight_has_the_fingerprint_that_it_has_on_a_cpu(graphs, shape):
    weight = torch.randn(shape).bfloat16()
    found, wanted = fingerprint(weight.cuda()), fingerprint(weight)
    assert found.hash == wanted.hash
    assert [found.norm, *found.buckets] == pytest.approx(
        [wanted.norm, *wanted.buckets], rel=1e-4, abs=0.02
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_the_fused_kernel_matches_the_reference(graphs, dtype):
    for width in (1, 31, 64, 576, 1001, 4096, 14336):
        tensor = (torch.randn(5, width) * 30).to(dtype)
        tensor[1] = 0
        if dtype.is_floating_point:
            tensor[2, ::7], tensor[3, -1] = torch.nan, torch.finfo(dtype).min
        batch = Batch()
        batch.add(tensor.cuda(), width)
        assert_rows(finish(batch)[0], as_array(tensor, width))
    assert KERNELS[torch.device("cuda", 0), dtype].trusted


def test_a_long_pass_reads_only_its_budget(graphs, record):
    model, ids = TinyForCausalLM("cuda"), texts("cuda", 1, (2, 300))[0]
    whole = record(lambda: (model(ids), dumper.flush(), model(ids)), model)
    thin = record(lambda: model(ids), model, PASS_TOKENS=100)
    assert 190 < len(hashes(thin, "layers.1.down")) <= 200
    assert hashes(thin).items() <= hashes(whole).items()


def test_the_doctor_finds_nothing_wrong(graphs):
    findings = list(diagnose_gpu(sys.executable))
    assert [finding.level for finding in findings] == ["ok"] * 5, findings
