"""Graphs as vLLM and SGLang capture them: in pieces, without the model's own call, in float8."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from layerdiff.capture.hooks.graphs.watch import GraphWatch
from layerdiff.capture.model.models import known_owner
from layerdiff.capture.state import control
from layerdiff.engines.sglang import report_shared_graphs
from layerdiff.kernels.graphs import stage
from layerdiff_core.format.whole import whole_tensors
from tests.graphs.test_replays import (
    Block,
    TinyForCausalLM,
    assert_quiet,
    hashes,
    replayed,
    texts,
)
from tests.support import cpu_graph

on_cpu = pytest.mark.parametrize("graphs", ["cpu"], indirect=True)


def graphed(graphs, function, kept):
    """Captures `function` at its first call, and replays it at each."""

    def run(x):
        if not kept:
            static = x.clone()
            with graphs.capture() as graph:
                kept.extend([graph, static, function(static)])
        kept[1].copy_(x)
        kept[0].replay()
        return kept[2]

    return run


def test_a_graph_of_the_body_alone_records_each_layer(graphs, record):
    """SGLang captures its prefill outside any pass, so each layer is a top-level call."""
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    eager = record(lambda: list(map(model, inputs)), model)

    def work():
        model(inputs[0])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(known_owner(model).adapter, "capture", lambda *_: None)
            static = inputs[0].clone()
            with graphs.capture() as graph:
                hidden = model.layers(model.embed(static))

        def forward(input_ids):
            static.copy_(input_ids)
            graph.replay()
            return model.lm_head(hidden)

        model.forward = forward
        list(map(model, inputs[1:]))

    run = record(work, model)
    assert hashes(run) == hashes(eager)
    assert_quiet(run)


def test_two_passes_in_one_graph_stage_the_tensor_between_them_twice(graphs, record):
    torch.manual_seed(0)
    model = Block().to(graphs.device)
    inputs = torch.randn(2, 4, 6, 64, device=graphs.device)
    eager = record(lambda: [model(model(x)) for x in inputs], model)
    run = record(lambda: replayed(graphs, model, inputs, call=lambda x: model(model(x))), model)
    found, wanted = ([item.rows["hash"].tolist() for item in n.passes] for n in (run, eager))
    assert len(found) == 4 and found == wanted


@pytest.mark.parametrize(("size", "rounds"), [(1 << 20, 1), (60_000, 2)])
def test_the_pieces_of_a_pass_are_summarized_together(graphs, record, monkeypatch, size, rounds):
    """A stage that holds only one piece is summarized after each."""
    model, inputs, sizes = TinyForCausalLM(graphs.device), texts(graphs.device, 3, (4, 9)), []
    eager = record(lambda: list(map(model, inputs)), model)
    reserve, summarize = stage.Stage.reserve, stage.Stage.summarize
    monkeypatch.setattr(stage.Stage, "reserve", lambda own, _, types: reserve(own, size, types))
    monkeypatch.setattr(
        stage.Stage, "summarize", lambda own: (sizes.append(len(own._staged)), summarize(own))
    )
    for block in model.layers:
        block.forward = graphed(graphs, block.forward, [])
    forwards = [block.forward for block in model.layers]

    def work():
        model(inputs[0])
        # As in compiled code, no module is called between the pieces.
        model.layers.forward = lambda x: forwards[1](forwards[0](x))
        for values in inputs[1:]:
            sizes.clear()
            model(values)

    run = record(work, model)
    for module in ("layers.0.up", "layers.1.down", "lm_head"):
        assert hashes(run, module) == hashes(eager, module) != {}
    if graphs.device == "cpu":  # a GPU's stage is shared with earlier tests
        assert sizes == [2 // rounds] * rounds


def test_narrowed_rules_leave_no_probe_of_a_later_layer_copying(graphs, record, monkeypatch):
    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    eager = record(lambda: list(map(model, inputs)), model)
    monkeypatch.setattr("layerdiff.capture.trace.staging.RESULT_ROWS", 5 * 26)

    def between(step):
        control.override(exclude="layers.1*,lm_head,layers,TinyForCausalLM" if step else None)

    run = record(lambda: replayed(graphs, model, inputs, between), model)
    assert len(hashes(run, "layers.0.up")) > 3 * 5 * 2
    assert hashes(run).items() <= hashes(eager).items()


@on_cpu
def test_a_temporary_that_crosses_a_break_is_not_held(graphs, record):
    """It lies in the graph's pool, where SGLang reuses it for the next size."""

    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.Identity()

        def forward(self, x, unused):
            residual = torch.from_numpy(np.ones((4, 64), np.float32))  # no node refers to it
            alive.append(StorageWeakRef(residual.untyped_storage()))
            self.reader(residual)
            segments[-1].capture_end()
            begin()
            return self.norm(x + 1)

    def begin():
        segments.append(graphs.new())
        segments[-1].capture_begin()

    def work():
        unused = torch.ones(4, 64)
        alive.append(StorageWeakRef(unused.untyped_storage()))
        begin()
        model(torch.ones(4, 64), unused)
        segments[-1].capture_end()
        for segment in segments:
            segment.nodes.clear()  # a real graph holds no tensor

    model, segments, alive = Broken(), [], []
    model.reader = nn.Identity()
    model.reader.forward = lambda x: None
    record(work, model)
    assert [not reference.expired() for reference in alive] == [True, False]


@on_cpu
def test_the_graphs_of_a_model_that_is_not_followed_give_no_notice(graphs, record):
    """Such as the pieces of a speculative draft."""
    model, draft, inputs = TinyForCausalLM("cpu"), TinyForCausalLM("cpu"), texts("cpu")
    draft.layers.forward = graphed(graphs, draft.layers.forward, [])

    def work():
        draft.embed(inputs[0])
        known_owner(draft.embed).muted = True
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("layerdiff.capture.hooks.passes.model_of", lambda module: None)
            list(map(draft, inputs))
        model(inputs[0])

    assert_quiet(record(work))


@on_cpu
def test_a_graph_that_is_older_than_the_recording_is_reported(graphs, record):
    model, inputs = TinyForCausalLM("cpu"), texts("cpu")
    model.layers.forward = graphed(graphs, model.layers.forward, [])
    model(inputs[0])
    [unseen] = record(lambda: model(inputs[1]), model).events("unseen")
    assert "older than the recording" in unseen.reason


@pytest.mark.parametrize("groups", [0, 1, 4], ids=["tensor", "row", "group"])
@pytest.mark.parametrize("tokens", [24, 7])
def test_float8_codes_are_recorded_with_their_scales(graphs, record, groups, tokens):
    class Quantize(nn.Module):
        def forward(self, x):
            parts = x.float().view(-1, 64 // groups if groups else x.numel())
            scale = parts.abs().amax(1, keepdim=True) / 448
            codes = (parts / scale).view(x.shape).to(torch.float8_e4m3fn)
            # SGLang lays the scales of groups out by columns.
            return codes, scale.view(-1, groups).t().contiguous().t() if groups else scale

    class Restore(nn.Module):
        def forward(self, pair):
            codes, scale = pair
            values = codes.float().view(scale.numel(), -1) * scale.reshape(-1, 1)
            return values.view(codes.shape).bfloat16()

    model, inputs = TinyForCausalLM(graphs.device), texts(graphs.device)
    model.layers.insert(1, Quantize()).insert(2, Restore())
    eager = record(lambda: list(map(model, inputs)), model)
    run = record(
        lambda: replayed(graphs, model, inputs), model, FULL="layers.1", PASS_TOKENS=tokens
    )
    assert len(hashes(run, "layers.1")) == 3 * tokens * 2
    assert hashes(run).items() <= hashes(eager).items()
    item, call = run.calls("layers.1")[-1]
    norms = np.linalg.norm(whole_tensors(item)[call.outputs[0][1]], axis=1)
    np.testing.assert_allclose(norms, item.rows_of(call.outputs[0][1])[0]["norm"], rtol=1e-5)
    assert_quiet(run)


@pytest.mark.parametrize("by_itself", [False, True], ids=["torch 2.13", "torch 2.14"])
def test_a_graph_is_instantiated_once(record, by_itself):
    class Graph(cpu_graph.CpuGraph):
        def capture_end(self):
            super().capture_end()
            if by_itself:  # torch 2.14 goes by the argument that `__new__` was given
                self.instantiate()
                self._has_graph_exec = True

        def instantiate(self):
            instantiated.append(self)

    def work():
        graph = Graph()
        graph.capture_begin()
        model(torch.ones(4, 64))
        graph.capture_end()

    instantiated, model = [], Block()
    GraphWatch(Graph, cpu_graph.CpuProbes()).install()
    record(work, model)
    assert len(instantiated) == len(set(instantiated)) == 2  # the self-test has one too


@pytest.mark.parametrize(("value", "notices"), [("1", 1), ("true", 1), ("0", 0), ("", 0)])
def test_graphs_that_sglang_deduplicates_are_reported(record, monkeypatch, value, notices):
    monkeypatch.setenv("SGLANG_ENABLE_CUDA_GRAPH_DEDUP", value)
    model = Block()
    run = record(lambda: (report_shared_graphs(), model(torch.ones(4, 64))), model)
    assert [each.blocks for each in run.events("unseen")] == [True] * notices


@on_cpu
def test_a_shared_summary_puts_each_pieces_rows_in_their_place(graphs, record, monkeypatch):
    """It is small, so that test_triton.py can run it with the fused kernel interpreted."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
    values = torch.randn(2, 8)
    eager = record(lambda: model(values), model, KERNEL="torch")
    if os.environ.get("TRITON_INTERPRET"):
        monkeypatch.setenv("LAYERDIFF_KERNEL", "triton")
    pieces = [graphed(graphs, block.forward, []) for block in model]
    model.forward = lambda x: pieces[2](pieces[1](pieces[0](x)))
    run = record(lambda: [model(values), model(values)], model)
    wanted, found = (
        {call.module: item.rows_of(call.outputs[0][1])["hash"].tolist() for item, call in n.calls()}
        for n in (eager, run)
    )
    assert_quiet(run)
    assert len(found) == 7 and found.items() <= wanted.items()
