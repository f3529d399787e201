"""Healthy models that amplify rounding, and faults in the same places."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.accuracy.subjects import SUBJECTS
from benchmarks.accuracy.texts import image
from layerdiff_analysis.align import alignment
from tests.support import tiny_models as tiny
from tests.support.forked import compare


def nearly_cancelling():
    """Its inputs lie close to a direction that the matrix ignores."""
    torch.manual_seed(0)
    linear, direction = torch.nn.Linear(128, 128, bias=False), torch.ones(128) / 128**0.5
    linear.weight.data -= torch.outer(linear.weight.data @ direction, direction)
    return torch.nn.Sequential(linear), 1 + 0.04 * torch.randn(1, 64, 128)


def weak_channels():
    """Its filters take differences of a smooth signal, the first ones almost exactly."""
    torch.manual_seed(0)
    convolution = torch.nn.Conv1d(1, 64, 2, bias=False)
    convolution.weight.data.uniform_(0.5, 1)
    convolution.weight.data[:, :, 1] = -0.8 * convolution.weight.data[:, :, 0]
    convolution.weight.data[:8, :, 1] = -0.98 * convolution.weight.data[:8, :, 0]
    return torch.nn.Sequential(convolution), torch.arange(400.0).div(90).sin().view(1, 1, -1)


@pytest.mark.parametrize("build", [nearly_cancelling, weak_channels])
def test_cancellation_is_no_fault_and_hides_none(record, build):
    model, inputs = build()
    half = copy.deepcopy(model).half()
    baseline = record(lambda: model(inputs))
    assert compare(baseline, record(lambda: half(inputs.half()))).verdict == "within_noise"
    tiny.alter(half, "0", lambda out: out * 1.05)
    (culprit,) = compare(baseline, record(lambda: half(inputs.half()))).culprits
    assert culprit.module == "0"


def test_large_attention_scores_get_a_note_and_no_blame(record):
    model, tokens = tiny.llama(), tiny.ids(40)
    attention = model.model.layers[2].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        slowly_rotating = torch.arange(projection.out_features) % 12 >= 9
        projection.bias = torch.nn.Parameter(16.0 * slowly_rotating)
    half = copy.deepcopy(model).bfloat16()
    half.set_attn_implementation("eager")
    report = compare(record(lambda: model(tokens)), record(lambda: half(tokens)))
    assert report.verdict == "within_noise"
    assert "model.layers.2.self_attn are so large" in report.notes[0]


def test_large_scores_are_seen_where_attention_has_no_output_projection(record):
    model, tokens, path = tiny.bert(), tiny.ids(40), "encoder.layer.1.attention.self"
    model.get_submodule(f"{path}.value").weight.data *= 10
    for name in ("query", "key"):
        model.get_submodule(f"{path}.{name}").bias.data.fill_(12.0)
    half = copy.deepcopy(model).bfloat16()
    half.set_attn_implementation("eager")
    report = compare(record(lambda: model(tokens)), record(lambda: half(tokens)))
    assert report.verdict == "within_noise"
    assert f"{path} are so large" in report.notes[0]


def test_attention_that_half_precision_breaks_is_named(record):
    model, tokens = tiny.llama(), tiny.ids(40)
    attention = model.model.layers[2].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        slowly_rotating = torch.arange(projection.out_features) % 12 >= 9
        projection.bias = torch.nn.Parameter(60.0 * slowly_rotating)
    half = copy.deepcopy(model).bfloat16()
    half.set_attn_implementation("eager")
    (culprit,) = compare(record(lambda: model(tokens)), record(lambda: half(tokens))).culprits
    assert culprit.module == "model.layers.2.self_attn" and "large_scores" in culprit.signs


@pytest.mark.parametrize("spoiled", [24, 1])  # the encoder's first tokens
def test_a_decoder_inherits_from_an_encoder_that_was_compared_in_another_chunk(
    record, monkeypatch, spoiled
):
    monkeypatch.setattr(alignment, "CHUNK_CELLS", 1)
    model, source, target = tiny.t5(), tiny.ids(24), tiny.ids(16, seed=3)
    baseline = record(lambda: model(source, decoder_input_ids=target))
    size = 0.05 * (torch.arange(24) < spoiled)[:, None]
    tiny.alter(model, "encoder.final_layer_norm", lambda out: out + size * torch.randn_like(out))
    report = compare(baseline, record(lambda: model(source, decoder_input_ids=target)))
    assert [culprit.module for culprit in report.culprits] == ["encoder.final_layer_norm"]


def test_nan_in_an_encoder_that_is_called_alone_is_its_makers(record):
    model, source, target = tiny.t5(), tiny.ids(24), tiny.ids(4, seed=3)

    def work():
        model(encoder_outputs=model.get_encoder()(source), decoder_input_ids=target)

    baseline, path = record(work), "encoder.block.0.layer.0.layer_norm"
    tiny.alter(model, path, lambda out: out * torch.nan)
    assert [culprit.module for culprit in compare(baseline, record(work)).culprits] == [path]


def test_a_similar_image_in_the_batch_is_not_taken_for_the_baselines(record):
    model, own = tiny.vit(), image(0, 32)
    batch = torch.cat([own + 0.15 * image(1, 32), own])
    report = compare(record(lambda: model(own)), record(lambda: model(batch)))
    assert report.verdict in ("identical", "within_noise")


@pytest.mark.slow
def test_tokens_near_a_massive_activation_are_no_fault_and_hide_none(record):
    """In a few of these 400 tokens, the product in an MLP amplifies rounding tenfold."""
    name, text = SUBJECTS["llama"].checkpoint, Path(__file__).with_name("long_text.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text.strip(), return_tensors="pt")
    tokens = tokens.input_ids.roll(-194)[:, :400]
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=3)
    model, half = (
        transformers.AutoModel.from_pretrained(name, config=config, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    baseline = record(lambda: model(tokens))
    report = compare(baseline, record(lambda: half(tokens)))
    assert report.verdict == "within_noise", report.summary
    mlp = next(layer for layer in report.layers if layer.module == "layers.2.mlp")
    assert mlp.worst_row_rel_l2 > 6 * mlp.median_row_rel_l2, "nothing was amplified"
    half.layers[2].mlp.down_proj.register_forward_pre_hook(
        lambda _, given: given[0] * (1 + 0.1 * torch.randn_like(given[0]))
    )
    (culprit,) = compare(baseline, record(lambda: half(tokens))).culprits
    assert culprit.module.startswith("layers.2.mlp")
