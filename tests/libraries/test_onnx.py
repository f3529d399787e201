import json
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from layerdiff import record_onnx
from layerdiff_core.config import settings
from tests.libraries import onnx_files as files
from tests.libraries.outcomes import assert_passes, blamed
from tests.support import tiny_models as tiny
from tests.support.recorded import Recorded

IDS = torch.cat([tiny.ids(20), tiny.ids(20, seed=1)])
FEED = {"input_ids": IDS.numpy()}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The river rose in the night, and by morning the old bridge was gone.", "A short one."]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    model, path = tiny.bert(), tmp_path_factory.mktemp("onnx") / "bert.onnx"
    return model, files.export(model, {"input_ids": IDS}, path, output="last_hidden_state")


@pytest.fixture(autouse=True)
def candidate_name(monkeypatch):
    monkeypatch.setenv("LAYERDIFF_RUN", "b")


def with_ort_values(session):
    values = {"input_ids": ort.OrtValue.ortvalue_from_numpy(FEED["input_ids"])}
    return session.run_with_ort_values(None, values)[0].numpy()


def with_vectors(session):
    native = ort.capi._pybind_state
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(FEED["input_ids"])._get_c_value())
    cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    session.run_with_ortvaluevector(
        ort.RunOptions(), ["input_ids"], feeds, ["last_hidden_state"], fetches, [cpu]
    )
    return fetches[0].numpy().copy()


def with_binding(bind):
    def run(session):
        binding = session.io_binding()
        bind(binding)
        binding.bind_output("last_hidden_state")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run


def in_background(session):
    done, found = threading.Event(), []
    session.run_async(None, FEED, lambda out, *_: (found.append(out[0].copy()), done.set()), None)
    assert done.wait(60)
    return found[0]


CALLS = {
    "run": lambda session: session.run(None, FEED)[0],
    "lists": lambda session: session.run(["last_hidden_state"], {"input_ids": IDS.tolist()})[0],
    "ort_values": with_ort_values,
    "vectors": with_vectors,
    "bound_array": with_binding(lambda b: b.bind_cpu_input("input_ids", FEED["input_ids"])),
    "bound_pointer": with_binding(
        lambda b: b.bind_input("input_ids", "cpu", 0, np.int64, IDS.shape, IDS.data_ptr())
    ),
    "async": in_background,
}


def test_every_way_to_run_a_session_is_recorded_and_unchanged(bert, record, compare, monkeypatch):
    model, path = bert
    record("a", model, lambda m: m(IDS))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2  # `run_async` needs a pool
    expected = ort.InferenceSession(path, options).run(None, FEED)[0]
    session = record_onnx(path, options, ["CPUExecutionProvider"])
    assert isinstance(session, ort.InferenceSession)
    for name, call in CALLS.items():
        assert np.array_equal(call(session), expected), name
    passes = Recorded.read(settings.store_dir(), "b").passes
    assert len(passes) == len(CALLS) and len({item.rows.tobytes() for item in passes}) == 1
    assert_passes(compare())


def test_the_sessions_options_hold_for_the_recorded_tensors(bert, record, compare, tmp_path):
    """An initializer that the options override is the one way to see this in the values."""
    model, path = bert
    record("a", model, lambda m: m(IDS))
    name = "own.weight"
    graph = onnx.load(path)
    (node,) = (n for n in graph.graph.node if "layer.1/output/LayerNorm" in n.name)
    node.input[1] = name  # the exporter merged equal weights
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(96, np.float32), name))
    onnx.save(graph, tmp_path / "own.onnx")
    options, value = ort.SessionOptions(), np.full(96, 1.5, np.float32)
    held = ort.OrtValue.ortvalue_from_numpy(value)
    options.add_initializer(name, held)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = saved = str(tmp_path / "optimized.onnx")
    record_onnx(tmp_path / "own.onnx", sess_options=options).run(None, FEED)
    assert blamed(compare()) == ["model.encoder.layer.1.output.LayerNorm"]
    assert options.optimized_model_filepath == saved and len(onnx.load(saved).graph.output) == 1


def test_a_run_that_cannot_be_read_is_a_loss_and_no_error(bert, record, compare):
    model, path = bert
    record("a", model, lambda m: m(IDS))
    session = record_onnx(path.read_bytes())
    session.run(None, FEED)
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("input_ids", FEED["input_ids"])
    binding.bind_output("last_hidden_state")
    session.run_with_iobinding(binding)
    report = compare()
    assert report.verdict == "inconclusive" and report.coverage.losses


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_both_exporters_files_pass_and_their_faults_are_named(
    dynamo, record, compare, tmp_path, monkeypatch
):
    model = tiny.llama(num_hidden_layers=2, use_cache=False)
    record("a", model, lambda m: m(IDS))
    model.model.layers[1].mlp.up_proj.weight.data *= 1.01
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    path = files.export(model, inputs, tmp_path / "model.onnx", dynamo)
    record("same", model, lambda m: m(IDS))
    record_onnx(path).run(None, files.arrays(inputs))
    assert_passes(compare("same", "b"))
    assert blamed(compare()) == ["model.model.layers.1.mlp.up_proj"]


@pytest.mark.slow
def test_a_file_that_optimum_published_passes_as_it_is_and_fused(
    record, compare, tmp_path, monkeypatch
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
    record("a", transformers.AutoModel.from_pretrained(MINILM).eval(), lambda m: m(**batch))
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    record_onnx(path).run(None, files.arrays(batch))
    report = compare()
    assert_passes(report)
    assert report.coverage.modules_compared > 80
    with files.quietly():
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(path, "bert", 12, 384, opt_level=0).save_model_to_file(f"{tmp_path}/O2.onnx")
    monkeypatch.setenv("LAYERDIFF_RUN", "fused")
    record_onnx(tmp_path / "O2.onnx").run(None, files.arrays(batch))
    assert not blamed(compare("a", "fused"))


@pytest.mark.slow
def test_a_model_of_images_is_compared_sample_by_sample(record, compare, tmp_path):
    model, images = tiny.vit(), torch.randn(3, 3, 32, 32)
    record("a", model, lambda m: m(images.flip(0)))
    (path,) = (p for p, _ in model.named_modules() if p.endswith("1.layernorm_after"))
    model.get_submodule(path).weight.data *= 1.01
    inputs = {"pixel_values": images}
    record_onnx(files.export(model, inputs, tmp_path / "vit.onnx")).run(None, files.arrays(inputs))
    assert blamed(compare()) == [f"model.{path}"]


@pytest.mark.slow
def test_min_cosine_gates_the_worst_row_of_an_output(bert, record, layerdiff, monkeypatch):
    model, path = bert

    def gate(limit):
        outcome = layerdiff("compare", "a", "b", "--min-cosine", f"{limit:.9f}", "--json")
        (result,) = json.loads(outcome.out)["gates"]
        return result["status"], result["precision"]

    def record_both():
        expected = record("a", model, lambda m: m(IDS))[0].detach()
        got = record_onnx(files.quantize(path, "int8.onnx")).run(None, FEED)[0]
        return 1 - float(torch.cosine_similarity(expected.double(), torch.tensor(got), -1).min())

    gap = record_both()
    assert [gate(1 - gap * factor) for factor in (4, 1.2, 1 / 4)] == [
        (status, "estimate") for status in ("passed", "undecided", "failed")
    ]
    monkeypatch.setenv("LAYERDIFF_FULL", "*")
    monkeypatch.setenv("LAYERDIFF_LAUNCH_ID", "whole")
    gap = record_both()
    assert [gate(1 - gap * factor) for factor in (1.02, 0.98)] == [
        (status, "exact") for status in ("passed", "failed")
    ]
