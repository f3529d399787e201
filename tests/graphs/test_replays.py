"""A replayed graph is recorded as the same calls would be in eager mode."""

import gc
import inspect

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

from layerdiff import dumper
from layerdiff.capture.hooks.compiled import markers, tracing
from layerdiff.capture.state import control
from layerdiff.capture.state.sampling import is_sampled
from layerdiff.kernels.graphs import stage
from layerdiff.recorder import session
from layerdiff_core.format.whole import whole_tensors
from layerdiff_core.records import TokenFlag
from tests.support import cpu_graph
from tests.support.tensors import assert_same_tensors


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(64, 192), nn.ReLU(inplace=True), nn.Linear(96, 64)

    def forward(self, x):
        return x + self.down(self.act(self.up(x))[..., 96:])


class TinyForCausalLM(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(500, 64), nn.Sequential(Block(), Block())
        self.lm_head, self.is_causal = nn.Linear(64, 500), True
        self.to(device, torch.bfloat16)

    def forward(self, input_ids):
        return self.lm_head(self.layers(self.embed(input_ids)))


def texts(device, count=3, shape=(4, 6)):
    return torch.randint(500, (count, *shape), generator=torch.Generator().manual_seed(1)).to(
        device
    )


def replayed(graphs, model, inputs, between=lambda step: None, call=None):
    static, outputs = torch.zeros_like(inputs[0]), []
    with session.paused():
        model(static)
    with graphs.capture() as graph:
        output = (call or model)(static)
    for step, values in enumerate(inputs):
        between(step)
        static.copy_(values)
        graph.replay()
        outputs.append(output.clone())
    return outputs


def hashes(run, module=None):
    """By module, slot and token."""
    return {
        (call.module, slot, is_output, int(token["name"])): item.rows_of(tensor)["hash"][0, row]
        for item, call in run.calls(module)
        for is_output, slots in enumerate((call.inputs, call.outputs))
        for slot, tensor in slots
        if (axis := item.layout.tensors[tensor].axis) >= 0
        for token, row in zip(item.tokens, item.axes[axis], strict=True)
        if row >= 0
    }


def assert_quiet(run):
    assert run.events("loss") == run.events("unseen") == []


def test_replayed_passes_equal_eager_ones_row_for_row(graphs, record):
    model, inputs, seen = TinyForCausalLM(graphs.device), texts(graphs.device), []
    eager = record(lambda: seen.extend(map(model, inputs)), model)
    run = record(lambda: seen.extend(replayed(graphs, model, inputs)), model)
    assert_same_tensors(seen[:3], seen[3:])
    assert_quiet(run)
    for found, wanted in zip(run.passes, eager.passes, strict=True):
        assert (found.layout.calls, found.layout.tensors) == (
            wanted.layout.calls,
            wanted.layout.tensors,
        )
        assert found.tokens.tobytes() == wanted.tokens.tobytes()
        assert (found.rows["hash"] == wanted.rows["hash"]).all()
        np.testing.assert_allclose(found.rows["buckets"], wanted.rows["buckets"], atol=1e-3)
        assert (found.top["ids"] == wanted.top["ids"]).all()
        assert found.schedule.graph


def test_a_graph_of_the_forward_method_is_one_pass(graphs, record):
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    eager = record(lambda: list(map(model.forward, inputs)), model)
    run = record(lambda: replayed(graphs, model, inputs, call=model.forward), model)
    assert (len(run.passes), hashes(run)) == (3, hashes(eager))


def test_a_graph_that_feeds_itself_through_a_static_cache_names_its_tokens(graphs, record, llama):
    llama, prompt = llama.to(graphs.device), texts(graphs.device)[0] % 100
    llama.set_attn_implementation("eager")
    name = "cache" if "cache" in inspect.signature(llama.forward).parameters else "past_key_values"

    def generate(graphed):
        cache, token = hf.StaticCache(llama.config, max_cache_len=16), prompt[:, :1].clone()
        mask = torch.zeros(4, 1, 1, 16, device=graphs.device)

        def step():
            token.copy_(llama(token, attention_mask=mask, **{name: cache}).logits.argmax(-1))

        with session.paused():
            step()
        if graphed:
            with graphs.capture() as graph:
                step()
        cache.reset()
        token.copy_(llama(prompt, **{name: cache}).logits[:, -1:].argmax(-1))
        for _ in range(3):
            graph.replay() if graphed else step()

    eager, run = (record(lambda: generate(graphed), llama) for graphed in (False, True))  # noqa: B023
    assert [item.tokens["position"][0] for item in run.passes] == [0, 6, 7, 8]
    assert hashes(run) == hashes(eager)
    assert_quiet(run)


def test_graphs_inside_a_pass_join_it(graphs, record):
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    eager = record(lambda: list(map(model, inputs)), model)

    def piecewise(block):
        forward, kept = block.forward, []

        def run(x):
            if not kept:
                static = x.clone()
                with graphs.capture() as graph:
                    kept.extend([graph, static, forward(static)])
            kept[1].copy_(x)
            kept[0].replay()
            return kept[2]

        return run

    for block in model.layers:
        block.forward = piecewise(block)
    run = record(lambda: list(map(model, inputs)), model)
    assert hashes(run) == hashes(eager)
    assert run.passes[-1].layout.calls == eager.passes[-1].layout.calls
    assert_quiet(run)


def test_one_call_can_span_several_graphs(graphs, record):
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    eager = record(lambda: list(map(model, inputs)), model)
    static, segments, pool = inputs[0].clone(), [], {}
    stream = torch.cuda.Stream() if graphs.device == "cuda" else None

    def begin():
        segments.append(graphs.new())
        segments[-1].capture_begin(**pool)

    def work():
        model.layers[1].act.register_forward_hook(lambda *_: segments[-1].capture_end() or begin())
        with torch.cuda.stream(stream):
            if stream is not None:
                torch.cuda.synchronize()
                pool["pool"] = torch.cuda.graph_pool_handle()
                with session.paused():
                    model.lm_head(model.layers[0](model.embed(static)))
            begin()
            model(static)
            segments[-1].capture_end()
        for values in inputs:
            static.copy_(values)
            for segment in segments:
                segment.replay()

    run = record(work, model)
    assert (len(segments), len(run.passes), hashes(run)) == (2, 3, hashes(eager))


def test_rows_beyond_the_stage_are_counted(graphs, record, monkeypatch):
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    eager = record(lambda: list(map(model, inputs)), model)
    monkeypatch.setattr("layerdiff.capture.trace.staging.RESULT_ROWS", 5 * 26)
    run = record(lambda: replayed(graphs, model, inputs), model)
    for item in run.passes:
        assert (item.tokens["flags"] & TokenFlag.THINNED == 0).sum() == 5
    assert len(hashes(run, "lm_head")) == 3 * 5 * 2
    assert hashes(run).items() <= hashes(eager).items()
    assert stage.STAGE_BYTES < 200 << 20


def test_only_sampled_requests_are_stored(graphs, record):
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    eager = record(lambda: list(map(model, inputs)), model, SAMPLE="40%")
    run = record(lambda: replayed(graphs, model, inputs), model, SAMPLE="40%")
    wanted = [text for text in inputs.flatten(0, 1).tolist() if is_sampled(text, 0.4)]
    assert 0 < len(wanted) < 12
    assert [
        text for item in run.passes for text in item.tokens["id"].reshape(-1, 6).tolist()
    ] == wanted
    assert hashes(run) == hashes(eager)


def test_nan_in_a_request_that_is_not_sampled_is_recorded(graphs, record):
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    model.embed.weight[inputs[1, 2, 3]] = torch.nan
    [item] = record(lambda: replayed(graphs, model, inputs), model, SAMPLE="0").passes
    assert (item.step, item.tokens["position"].tolist(), item.rows["nan"].tolist()) == (1, [3], [1])


def test_control_chooses_steps_modules_and_whole_tensors(graphs, record):
    model, inputs, launches = TinyForCausalLM(graphs.device), texts(graphs.device, 4), []
    changes = [
        {"steps": "2-"},
        {},
        {"include": "*.down", "full": "layers.1.down"},
        {"include": None},
    ]

    def between(step):
        control.override(**changes[step])
        launches.append(graphs.probes.launches)

    run = record(lambda: replayed(graphs, model, inputs, between), model)
    assert launches[0] == launches[2]  # no probe ran
    narrow, wide = run.passes
    assert {call.module for call in narrow.layout.calls if call.outputs} == {
        "layers.0.down",
        "layers.1.down",
    }
    assert all(call.outputs for call in wide.layout.calls)
    tensor = run.calls("layers.1.down")[0][1].outputs[0][1]
    norms = np.linalg.norm(whole_tensors(narrow)[tensor], axis=1)
    np.testing.assert_allclose(norms, narrow.rows_of(tensor)[0]["norm"], rtol=1e-5)


def test_random_numbers_are_those_of_a_run_without_the_agent(graphs, record):
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout()).to(graphs.device)
    inputs, seen = torch.ones(4, 8, 64, device=graphs.device), []

    def work():
        torch.manual_seed(0)
        seen.append(torch.stack([*replayed(graphs, model, inputs), torch.rand_like(inputs[0])]))

    work()
    assert len(record(work, model, STEPS="every:2").passes) == 2
    assert torch.equal(*seen)


def test_a_model_of_images_with_any_strides(graphs, record):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5))
    model = model.to(graphs.device, memory_format=torch.channels_last)
    inputs = [
        torch.randn(2, 3, 8, 8, device=graphs.device).to(memory_format=torch.channels_last)
        for _ in range(2)
    ]
    eager = record(lambda: list(map(model, inputs)), model)
    run = record(lambda: replayed(graphs, model, inputs), model)
    for found, wanted in zip(run.passes, eager.passes, strict=True):
        assert (found.rows["hash"] == wanted.rows["hash"]).all()
        np.testing.assert_allclose(found.conditions, wanted.conditions, atol=1e-4)


def test_a_dump_in_a_graph_is_recorded(graphs, record):
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    model.layers.register_forward_hook(lambda _, args, out: dumper.dump("twice", 2 * out))
    eager = record(lambda: list(map(model, inputs)), model)
    run = record(lambda: replayed(graphs, model, inputs), model)
    assert hashes(run, "twice") == hashes(eager, "twice") != {}


class Careless(cpu_graph.CpuProbes):
    def copy_rows(self, table, number):
        pass


class Missing(cpu_graph.CpuProbes):
    def launch(self, table, number):
        raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("probes", "cause"), [(Careless, "other values"), (Missing, "no compiler")]
)
@pytest.mark.parametrize("graphs", ["cpu"], indirect=True)
def test_probes_that_fail_their_trial_are_not_used(graphs, record, capsys, probes, cause):
    model, inputs, seen = TinyForCausalLM("cpu"), texts("cpu"), []
    graphs.new = cpu_graph.watched(probes())
    run = record(lambda: (model(inputs[0]), seen.extend(replayed(graphs, model, inputs))), model)
    assert torch.equal(seen[2], model(inputs[2]))
    [unseen] = run.events("unseen")
    assert cause in unseen.reason
    assert capsys.readouterr().err.count(cause) == 1
    assert [item.step for item in run.passes] == [0]


def test_a_pass_inside_a_compiled_function_leaves_no_tensor_behind(record, monkeypatch):
    """On a GPU it would lie in the pool of torch's CUDA graphs, and torch would raise."""
    monkeypatch.setattr(tracing, "_replays_graphs", lambda graph: True)
    markers.operator()
    monkeypatch.setattr(markers, "new_token", lambda *_: torch.empty(1, dtype=torch.uint8))
    model, inputs = TinyForCausalLM("cpu"), texts("cpu")

    def live_tensors():
        dumper.flush()
        gc.collect()
        return {id(each): each for each in gc.get_objects() if type(each) is torch.Tensor}

    @torch.no_grad()
    def work():
        step = torch.compile(lambda ids: model(ids), backend="eager", fullgraph=True)
        step(inputs[0])
        before = live_tensors()
        step(inputs[1])
        assert [each.shape for key, each in live_tensors().items() if key not in before] == []

    assert len(record(work, model).passes) == 2
