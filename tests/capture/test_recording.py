"""What a pass holds: calls, edges, summaries, and the description of the run."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from layerdiff import dumper
from layerdiff.capture.model import models
from layerdiff.capture.state import control
from layerdiff.recorder import session
from layerdiff_core.models.api import Control
from layerdiff_core.rows import summarize
from tests.support.matching import ids

TEXT = ids(9)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def output_of(run, module):
    ((item, call),) = run.calls(module)
    return item.rows_of(call.outputs[0][1])[0]


def hashes(tensor):
    return summarize(tensor.reshape(-1, tensor.shape[-1]).numpy())["hash"].tolist()


def test_outputs_are_the_same_bits_and_the_summaries_are_theirs(record, llama):
    expected, results = llama(TEXT).logits, []
    run = record(lambda: results.append(llama(TEXT, labels=TEXT).logits), llama)
    assert torch.equal(results[0], expected)
    assert output_of(run, "")["hash"].tolist() == hashes(expected)
    (item,) = run.passes
    assert item.top["ids"][:, 0].tolist() == expected[0].argmax(-1).tolist()
    callable_paths = {path for path, _ in llama.named_modules()} - {"model.layers"}
    assert {call.module for call in item.layout.calls} == callable_paths


def test_an_input_that_is_an_earlier_output_is_an_edge(record, llama):
    (item,) = record(lambda: llama(TEXT), llama).passes
    calls = {call.module.removeprefix("model.layers.0."): call for call in item.layout.calls}
    outputs = {call.outputs[0][1] for call in item.layout.calls}
    assert calls["mlp.act_fn"].inputs[0][1] == calls["mlp.gate_proj"].outputs[0][1]
    assert calls["mlp.down_proj"].inputs[0][1] not in outputs  # the MLP's own product
    assert calls[""].outputs[0][1] == calls["lm_head"].outputs[0][1]
    assert item.layout.calls[calls["mlp.up_proj"].parent] is calls["mlp"]


def test_tensors_are_summarized_before_they_are_overwritten(record):
    model, values = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True)), torch.randn(3, 40)
    before = hashes(values)
    run = record(lambda: model(values), model)
    ((item, relu),) = run.calls("1")
    assert output_of(run, "0")["hash"].tolist() == before
    assert item.rows_of(relu.inputs[0][1])[0]["hash"].tolist() == before != hashes(values)


def test_what_a_hook_changes_belongs_to_its_module(record):
    model = nn.Sequential(nn.Identity())
    model[0].register_forward_hook(lambda module, args, output: output * 0)
    assert (output_of(record(lambda: model(torch.ones(2, 40)), model), "0")["zeros"] == 40).all()


@pytest.mark.parametrize(
    "dtype",
    ["float64", "bfloat16", "float16", "float8_e4m3fn", "int64", "uint8", "bool", "complex64"],
)
def test_any_dtype_stride_and_nesting(record, dtype):
    values = torch.arange(24.0).reshape(4, 6).t().to(getattr(torch, dtype))
    model = Applying(lambda _, x: {"a": [x, (x[:0], None)], "b": x[0, 0], "c": "text"})
    run = record(lambda: model(torch.ones(6, 1), values), model)
    ((item, call),) = run.calls("")
    specs = {slot: item.layout.tensors[index] for slot, index in call.outputs}
    assert {slot: spec.rows for slot, spec in specs.items()} == {"a.0": 6, "a.1.0": 0, "b": 1}
    assert specs["a.0"].dtype == dtype
    expected = (values.real if values.is_complex() else values).double().norm(dim=1)
    np.testing.assert_allclose(output_of(run, "")["norm"], expected, rtol=1e-5)
    assert not run.events("loss")


def test_a_tensor_that_cannot_be_read_is_counted(record, capsys):
    model = Applying(lambda x: (x, x.to_sparse()))
    run = record(lambda: model(torch.eye(3)), model)
    assert [event.tensors for event in run.events("loss")] == [1]
    assert "counted as lost" in capsys.readouterr().err


def test_children_of_an_excluded_module_hang_on_the_nearest_recorded_one(record, llama):
    (item,) = record(lambda: llama(TEXT), llama, EXCLUDE="LlamaMLP").passes
    parents = {call.module: item.layout.calls[call.parent].module for call in item.layout.calls}
    assert "model.layers.0.mlp" not in parents
    assert parents["model.layers.0.mlp.up_proj"] == "model.layers.0"


def test_a_module_swapped_in_later_is_recorded(record):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def work():
        model(torch.ones(1, 4))
        model[1] = nn.Tanh()
        model(torch.ones(1, 4))

    assert [call.cls for _, call in record(work, model).calls("1")] == ["ReLU", "Tanh"]


def test_an_exception_reaches_the_host_and_recording_goes_on(record):
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 4))

    def work():
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(1, 5))
        model(torch.ones(1, 4))

    failed, healthy = record(work, model).passes
    assert failed.context == {"raised": "RuntimeError"}
    assert [len(call.outputs) for call in failed.layout.calls] == [0, 1, 0]
    assert [len(call.outputs) for call in healthy.layout.calls] == [1, 1, 1]


@pytest.mark.filterwarnings("ignore")
def test_calls_that_compute_nothing_make_no_run(record):
    def work():
        model = nn.Linear(4, 4)
        torch.fx.symbolic_trace(nn.Sequential(model))
        torch.jit.trace(model, torch.ones(4), check_trace=False)
        torch.vmap(model)(torch.ones(2, 4))
        nn.Linear(4, 4, device="meta")(torch.ones(4, device="meta"))
        with session.paused():
            model(torch.ones(4))

    assert record(work).frames == []


def test_only_attached_models_are_recorded_until_detached(record, monkeypatch):
    monkeypatch.setattr(models, "callbacks", [])  # those of earlier tests would keep the wrapper
    inner = nn.Sequential(nn.Linear(4, 4))
    outer = nn.Sequential(nn.Tanh(), inner)

    def work():
        outer(torch.ones(4))
        assert nn.Module._call_impl.__module__ != nn.Module.__module__
        dumper.detach()
        assert nn.Module._call_impl.__module__ == nn.Module.__module__
        outer(torch.ones(4))

    assert [call.cls for _, call in record(work, inner).calls()] == ["Sequential", "Linear"]


def test_the_agent_keeps_no_model_or_tensor_alive(record):
    def work():
        model, values = nn.Sequential(nn.Linear(4, 4)), torch.ones(2, 4)
        references = [weakref.ref(each) for each in (model, model[0], values, model(values))]
        del model, values
        assert [reference() for reference in references] == [None] * 4

    gc.disable()
    try:
        assert len(record(work).passes) == 1
    finally:
        gc.enable()


def test_the_run_describes_what_it_ran_on_without_secrets(record, llama, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    llama.config.api_key = llama.config.use_auth_token = "hf_secret"
    llama.config._name_or_path = "https://user:hf_secret@host/model?signature=hf_secret"
    run = record(lambda: [llama(TEXT), llama(TEXT)], llama)
    (environment,), (model,) = run.events("environment"), run.events("model")
    assert environment.values["torch"] == torch.__version__
    assert (environment.values["device"], environment.values["dtype"]) == ("cpu", "float32")
    assert model.config["hidden_size"] == 64
    assert model.weights["model.norm.weight"].norm == pytest.approx(8)
    assert "model.rotary_emb.inv_freq" in model.weights
    assert "hf_secret" not in environment.model_dump_json() + model.model_dump_json()


def test_tokens_get_their_texts_from_a_local_tokenizer(record, llama, tmp_path):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel

    Tokenizer(WordLevel({"a": 0, "b": 1, "c": 2}, "a")).save(str(tmp_path / "tokenizer.json"))
    llama.config._name_or_path = str(tmp_path)
    run = record(lambda: [llama(torch.tensor([text])) for text in ([1, 1], [1, 2, 99])], llama)
    assert [event.texts for event in run.events("token_texts")] == [{1: " b"}, {2: " c"}]


def test_live_control_applies_from_the_next_pass(record, llama):
    changes = [{"enabled": False}, {"include": "lm_head"}, {"steps": "0"}, {"include": "[("}, {}]

    def work():
        for change in changes:
            control.apply_remote(Control(**change))
            llama(TEXT)

    sizes = {item.step: len(item.layout.calls) for item in record(work, llama).passes}
    assert sizes.keys() == {1, 3, 4}
    assert sizes[1] == 1 < sizes[4]


def test_a_cache_is_let_go_when_its_pass_raises(record, llama):
    def work():
        cache = llama(TEXT, use_cache=True).cache
        reference = weakref.ref(cache)
        with contextlib.suppress(IndexError):
            llama(TEXT + 1000, cache=cache)
        del cache
        gc.collect()
        assert reference() is None

    assert len(record(work, llama).passes) == 2
