import json
import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import transformers

from layerdiff import dumper, record_onnx
from layerdiff.capture.stream import writer
from tests.gates.ports import Port
from tests.support import tiny_models as tiny

IDS = torch.cat([tiny.ids(20), tiny.ids(20, seed=1)])
run = torch.no_grad()(lambda model: model(IDS))


@pytest.fixture(params=["tiny", pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow)])
def original(request, record):
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "n_embd": 64, "n_layer": 3, "n_head": 4, "initializer_range": 0.1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    if request.param != "tiny":
        model = transformers.GPT2LMHeadModel.from_pretrained(request.param)
    model.config.use_cache = False
    record("original", model.eval(), run)
    return model


@pytest.fixture
def verdict(layerdiff):
    def compare(name, *words):
        report = json.loads(layerdiff("compare", "original", name, "--json", *words).out)
        blamed = [culprit["module"] for culprit in report["culprits"]]
        return blamed or report["summary"] * (report["verdict"] == "inconclusive")

    return compare


def test_a_port_passes_with_no_map_and_its_faults_are_named(original, record, verdict, tmp_path):
    record("port", Port(original), run)
    assert not verdict("port", "--save-map", "map.json")
    assert (
        json.loads((tmp_path / "map.json").read_text())["stages.*.dense.back"]
        == "transformer.h.*.mlp.c_proj"
    )
    assert not verdict("port", "--map", "map.json")
    faults = {
        "stages.1.dense": lambda dense: setattr(dense, "form", "none"),
        "stages.2.mixer": lambda mixer: setattr(mixer, "scale", 1.0),
        "stages.0.mixer.out": lambda out: out.weight.data.copy_(out.weight.data.T.clone()),
    }
    for path, plant in faults.items():
        port = Port(original)
        plant(port.get_submodule(path))
        record(path, port, run)
        assert verdict(path) == [path]


def activations(model):
    found = {}
    for path, module in model.named_modules():
        if path.endswith(("ln_1", "c_attn", "attn", "ln_2", "mlp", "wte", "c_fc", "c_proj")):
            module.register_forward_hook(
                lambda _, __, out, path=path: found.update(
                    {path: out[0] if type(out) is tuple else out}
                )
            )
    run(model)
    return found


NO_TORCH = """
import sys
sys.modules["torch"] = None
import numpy
from layerdiff import dumper
arrays = dict(numpy.load("arrays.npz"))
with dumper.tokens(arrays.pop("input_ids")):
    for path, array in arrays.items():
        dumper.dump(path, array)
"""


@pytest.mark.parametrize("original", ["tiny"], indirect=True)
@pytest.mark.parametrize("faulty", [[], ["transformer.h.1.ln_2"]])
def test_arrays_compare_with_a_recorded_model(original, layerdiff, verdict, faulty, monkeypatch):
    for path in faulty:
        tiny.alter(original, path, lambda out: out * 1.05)
    found = activations(original)
    np.savez("arrays.npz", input_ids=IDS, **found)
    copies = {path: tensor.clone() for path, tensor in found.items()}
    safetensors.torch.save_file(copies | {"input_ids": IDS}, "tensors.safetensors")
    assert (
        layerdiff("import", "arrays.npz").code
        == layerdiff("import", "tensors.safetensors").code
        == 0
    )
    variables = {"LAYERDIFF_ENABLE": "1", "LAYERDIFF_RUN": "no torch"}
    subprocess.run([sys.executable, "-c", NO_TORCH], env=os.environ | variables, check=True)
    monkeypatch.setenv("LAYERDIFF_RUN", "dumped")
    dumper.override_enable(True)
    with dumper.tokens(IDS):
        for path, tensor in found.items():
            dumper.dump(path, tensor.numpy())
    writer.close()
    for name in ("arrays", "tensors", "no torch", "dumped"):
        assert list(verdict(name)) == faulty, name


def test_a_damaged_file_is_refused(layerdiff, tmp_path):
    np.savez("objects.npz", a=np.array([{}]))
    (tmp_path / "cut.safetensors").write_bytes(b"\x10" * 5)
    assert "Python objects" in layerdiff("import", "objects.npz").err
    assert "Save it again" in layerdiff("import", "cut.safetensors").err


@pytest.mark.slow
def test_onnx_runtime_compares_with_torch(original, verdict, monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's, about its own internals
        torch.onnx.export(original, (IDS,), "model.onnx", input_names=["input_ids"], verbose=False)
    graph, path = onnx.load("model.onnx"), "transformer.h.1.mlp.c_fc"
    (weight,) = (each for each in graph.graph.initializer if each.name == f"{path}.weight")
    weight.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.01, weight.name)
    )
    onnx.save(graph, "spoiled.onnx")
    for name, faulty in (("model", []), ("spoiled", [path])):
        monkeypatch.setenv("LAYERDIFF_RUN", name)
        (logits,) = record_onnx(f"{name}.onnx").run(None, {"input_ids": IDS.numpy()})
        assert logits.shape[:2] == IDS.shape and list(verdict(name)) == faulty
