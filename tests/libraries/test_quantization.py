"""Honest quantization is signed off, and a layer that wastes its format is not."""

import copy
import json
import shlex
import sys

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from layerdiff import isolate, record_onnx
from layerdiff_core.errors import LayerdiffError
from tests.libraries import onnx_files as files
from tests.libraries import quantized
from tests.libraries.outcomes import assert_passes, blamed
from tests.libraries.quantized import IDS, run, with_outliers
from tests.support import tiny_models as tiny

BROKEN = "model.layers.1.mlp.down_proj"
slow, sweep = pytest.mark.slow, pytest.mark.sweep
W8A8 = "Int8DynamicActivationInt8Weight"


def sign_off(baseline, candidate, work=run):
    with files.quietly():
        return isolate(baseline, candidate, work, expect="quantization")


def assert_signed_off(report, words, count=14):
    assert_passes(report)
    assert sum(layer.accepted for layer in report.layers) == count
    assert any(words in note for note in report.notes), report.notes


@pytest.mark.parametrize(
    ("config", "dtype", "words"),
    [
        ((W8A8,), torch.float32, "activations int8 per token"),
        pytest.param((W8A8,), torch.bfloat16, "activations int8 per token", marks=sweep),
        pytest.param(("Float8WeightOnly",), torch.bfloat16, "float8 per channel", marks=slow),
        pytest.param(
            ("Int8DynamicActivationIntxWeight", torch.int4, 32),
            torch.float32,
            "int4 in groups of 32, activations int8",
            marks=slow,
        ),
    ],
)
def test_torchao(config, dtype, words):
    baseline = with_outliers(dtype)
    assert_signed_off(sign_off(baseline, quantized.torchao(baseline, *config)), words)


@pytest.mark.parametrize("paths", [[BROKEN], pytest.param(None, marks=sweep)])
def test_int8_that_uses_a_sixteenth_of_its_range_is_at_fault(paths):
    """Its scale was computed with int4's largest code."""
    baseline = with_outliers()
    candidate = quantized.torchao(baseline, "Int8WeightOnly")
    paths = paths or [path for path, _ in baseline.named_modules() if path.endswith("_proj")]
    for path in paths:
        weight = candidate.get_submodule(path).weight
        weight.scale.mul_(127 / 7)
        weight.qdata.copy_((baseline.get_submodule(path).weight.data / weight.scale).round())
    assert blamed(sign_off(baseline, candidate)) == paths


@slow
@pytest.mark.parametrize(
    ("weights", "dtype", "freeze"),
    [
        ("qint8", torch.bfloat16, True),
        ("qfloat8", torch.float32, False),
    ],
)
def test_quanto(weights, dtype, freeze):
    """Its int4 is left out, since that compiles a C++ extension for a minute."""
    baseline = with_outliers(dtype)
    report = sign_off(baseline, quantized.quanto(baseline, weights, freeze))
    assert_signed_off(report, f"quanto weights {weights[1:]}")


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param("W4A16", marks=slow),
        *(pytest.param(name, marks=sweep) for name in ("W8A8", "FP8")),
    ],
)
def test_a_compressed_tensors_checkpoint(preset, tmp_path):
    baseline = with_outliers()
    candidate = quantized.compressed(baseline, preset, tmp_path / "honest")
    assert_signed_off(sign_off(baseline, candidate), "compressed-tensors")

    def spoil(model):
        module = model.get_submodule(BROKEN)
        if preset == "FP8":  # calibrated on nearly nothing
            module.input_scale.data /= 20
        else:
            module.weight_scale.data *= 4

    candidate = quantized.compressed(baseline, preset, tmp_path / "spoiled", spoil)
    assert blamed(sign_off(baseline, candidate)) == [BROKEN]


@slow
def test_smoothed_norms_are_accepted_only_if_their_readers_make_up_for_them():
    baseline = with_outliers()
    candidate = quantized.torchao(quantized.smoothed(baseline), W8A8)
    assert_signed_off(sign_off(baseline, candidate), "activations int8", count=16)
    norm = "model.layers.1.post_attention_layernorm"
    candidate.get_submodule(norm).weight.data = baseline.get_submodule(norm).weight.data.clone()
    assert blamed(sign_off(baseline, candidate)) == [
        f"model.layers.1.mlp.{p}_proj" for p in ("gate", "up")
    ]


class ByteLinear(torch.nn.Module):
    """An engine's own layer, which declares nothing."""

    def __init__(self, linear, top=127):
        super().__init__()
        self.register_buffer("scale", linear.weight.data.abs().amax(1, keepdim=True) / top)
        self.register_buffer("codes", (linear.weight.data / self.scale).round().to(torch.int8))

    def forward(self, x):
        step = x.abs().amax(-1, keepdim=True).clamp_min(1e-20) / 127
        return (x / step).round() * step @ (self.codes * self.scale).T


@slow
def test_a_format_that_nothing_declares_is_read_from_its_behaviour():
    baseline = with_outliers()
    candidate = copy.deepcopy(baseline)
    for path, linear in baseline.named_modules():
        if path.endswith("_proj"):
            candidate.set_submodule(path, ByteLinear(linear, 7 if path == BROKEN else 127))
    report = sign_off(baseline, candidate)
    assert blamed(report) == [BROKEN] and "activations int8 per token" in " ".join(report.notes)


def test_compare_says_what_to_run_and_allows_for_activations_that_both_runs_round(record, compare):
    baseline = with_outliers()
    int8 = quantized.torchao(baseline, W8A8)
    record("a", baseline, run)
    record("b", int8, run)
    report = compare()
    assert report.verdict == "regression" and "isolate --expect quantization" in report.summary
    assert report.isolate_command.endswith("--expect quantization")
    # A difference far below one step moves some activations to the next level.
    tiny.alter(int8, "model.embed_tokens", lambda out: out * (1 + 2e-6 * torch.randn_like(out)))
    int8.set_attn_implementation("eager")
    record("again", int8, run)
    assert_passes(compare("b", "again"))
    tiny.alter(
        int8, "model.layers.0.self_attn.v_proj", lambda out: out + 0.1 * torch.randn_like(out)
    )
    record("faulty", int8, run)
    assert blamed(compare("b", "faulty")) == ["model.layers.0.self_attn.v_proj"]


@slow
def test_a_model_with_no_logits_is_signed_off():
    baseline = with_outliers()
    report = sign_off(baseline.model, quantized.torchao(baseline, W8A8).model)
    assert_signed_off(report, "int8")


def either(inputs):
    def work(model):
        if isinstance(model, torch.nn.Module):
            with torch.no_grad():
                return model(**inputs)
        return model.run(None, files.arrays(inputs))

    return work


@pytest.mark.parametrize(
    "options",
    [
        # With all eight bits, its sums really saturate on a processor that lacks VNNI.
        pytest.param({"reduce_range": True}, marks=slow),
        pytest.param({"per_channel": True, "reduce_range": True}, marks=sweep),
    ],
)
def test_onnx_runtimes_int8(options, tmp_path):
    model = tiny.llama(num_hidden_layers=2, use_cache=False)
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    path = files.export(model, inputs, tmp_path / "model.onnx")
    int8 = files.quantize(path, tmp_path / "int8.onnx", **options)
    report = sign_off(model, record_onnx(int8), either(inputs))
    assert_signed_off(report, "activations int8 per tensor", count=16)
    assert report.proof.kl_before > 0 and any(layer.harm for layer in report.layers)

    def coarser(name, array):
        if name.endswith("_quantized"):
            return np.round(array / 16).astype(array.dtype)
        return array * np.float32(16) if name.endswith("_scale") else array

    spoiled = files.alter(int8, tmp_path / "spoiled.onnx", "layers.1/mlp/down_proj", coarser)
    for baseline in (record_onnx(path), model):
        report = sign_off(baseline, record_onnx(spoiled), either(inputs))
        assert blamed(report) == [f"model.{BROKEN}"]


SCRIPT = """
import sys, numpy
from layerdiff import record_onnx
record_onnx(sys.argv[1]).run(None, dict(numpy.load("inputs.npz")))
"""


@sweep
def test_the_int8_file_that_optimum_published_is_signed_off_from_the_command_line(
    layerdiff, tmp_path
):
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["The river rose in the night, and by morning the old bridge was gone.", "A short one."]
    np.savez("inputs.npz", **tokenizer(texts, padding=True, return_tensors="np"))
    (tmp_path / "embed.py").write_text(SCRIPT)
    words = ["isolate", "--expect", "quantization", "--json"]
    for side, name in (("baseline", "model"), ("candidate", "model_quantized")):
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
        words += [f"--{side}-command", shlex.join([sys.executable, "embed.py", path])]
    outcome = layerdiff(*words)
    assert outcome.code == 0, outcome.err + outcome.out[:2000]
    assert sum(layer["accepted"] for layer in json.loads(outcome.out)["layers"]) == 39


@sweep
def test_int8_of_a_trained_model_is_signed_off():
    """Its massive activations make some tokens' steps very coarse."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=4)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=torch.float32
    )
    text = "The river rose in the night, and by morning the old bridge was gone."
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    work = torch.no_grad()(lambda each: each(ids))
    assert_signed_off(sign_off(model.model, quantized.torchao(model, W8A8).model, work), "int8", 28)


@sweep
def test_int8_of_a_file_from_the_dynamo_exporter_is_refused_with_the_cause(tmp_path):
    """The quantizer drops the scopes of the nodes that it replaces."""
    model, inputs = tiny.llama(num_hidden_layers=1, use_cache=False), {"input_ids": IDS}
    path = files.export(model, inputs, tmp_path / "model.onnx", dynamo=True)
    session = record_onnx(files.quantize(path, tmp_path / "int8.onnx"))
    with pytest.raises(LayerdiffError, match="lost their names"):
        sign_off(model, session, either(inputs))
