"""Speculation, adapters, image towers and other engines' column orders are ordinary use."""

import copy
from contextlib import contextmanager

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

from layerdiff import dumper, isolate
from tests.libraries.outcomes import assert_passes, blamed
from tests.support import tiny_models as tiny

IDS = torch.cat([tiny.ids(24), tiny.ids(24, seed=1)])
HEAD = 24
run = torch.no_grad()(lambda model: model(input_ids=IDS))


@pytest.fixture
def record_all(monkeypatch):
    """Every model that the work calls, as under LAYERDIFF_ENABLE."""

    def record(name, work):
        monkeypatch.setenv("LAYERDIFF_RUN", name)
        dumper.override_enable(True)
        with torch.no_grad():
            work()
        dumper.detach()

    return record


@pytest.mark.parametrize(
    "draft_layers", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 7))]
)
def test_assisted_generation_is_compared_with_the_target(record_all, compare, draft_layers):
    """The draft runs first, and is of the same class."""
    target, draft = tiny.llama(), tiny.llama(num_hidden_layers=draft_layers)
    if draft_layers == 1:
        draft.load_state_dict(target.state_dict(), strict=False)
    else:
        for weight in draft.parameters():
            weight.data = weight.data.flip(0)

    def generate(**extra):
        return lambda: target.generate(IDS[:1], max_new_tokens=4, do_sample=False, **extra)

    record_all("a", generate())
    record_all("b", generate(assistant_model=draft))
    assert_passes(compare())
    assert_passes(compare("b", "a"))
    tiny.alter(target, "model.layers.0.mlp.up_proj", lambda out: out * 1.2)
    record_all("faulty", generate(assistant_model=draft))
    assert blamed(compare("a", "faulty")) == ["model.layers.0.mlp.up_proj"]


def test_models_pair_by_their_weights_and_a_second_copy_is_judged_too(record_all, compare):
    policy, reference = tiny.llama(), tiny.llama()
    policy.lm_head.weight.data *= 1.02
    record_all("a", lambda: (run(policy), run(reference)))
    record_all("b", lambda: (run(reference), run(policy)))
    assert compare().verdict == "identical"
    second = tiny.llama()
    tiny.alter(second, "model.norm", lambda out: out * 1.2)
    record_all("one", lambda: run(reference))
    record_all("two", lambda: (run(reference), run(second)))
    assert blamed(compare("one", "two")) == ["LlamaForCausalLM#2:model.norm"]


def adapted(model, targets, **options):
    config = LoraConfig(
        r=8, lora_alpha=16, target_modules=targets, task_type="CAUSAL_LM", **options
    )
    model = get_peft_model(model, config).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.02)
    return model


@pytest.mark.parametrize(
    ("targets", "dtype"), [(["q_proj", "v_proj"], torch.bfloat16), ("all-linear", torch.float32)]
)
def test_a_merged_adapter_passes_and_a_lost_one_does_not(record, compare, targets, dtype):
    model = adapted(tiny.llama(num_hidden_layers=2).to(dtype), targets)
    record("a", model, run)
    record("b", copy.deepcopy(model).merge_and_unload(), run)
    assert_passes(compare())
    assert_passes(compare("b", "a"))
    record("lost", copy.deepcopy(model).unload(), run)
    assert blamed(compare("a", "lost"))[0] == "model.layers.0.self_attn.q_proj"


@contextmanager
def rope_on_neighbours():
    def turn(q, k, cos, sin, **_):
        angles = torch.complex(*(t[:, None, :, : HEAD // 2].float() for t in (cos, sin)))
        pairs = (
            torch.view_as_complex(t.float().unflatten(-1, (-1, 2)).contiguous()) for t in (q, k)
        )
        return [torch.view_as_real(t * angles).flatten(-2).to(q.dtype) for t in pairs]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_llama, "apply_rotary_pos_emb", turn)
        yield


def interleaved(model):
    """With q and k in llama.cpp's order."""
    model = copy.deepcopy(model)
    for path, linear in model.named_modules():
        if path.endswith(("q_proj", "k_proj")):
            halves = linear.weight.data.unflatten(0, (-1, 2, HEAD // 2))
            linear.weight.data = halves.transpose(1, 2).flatten(0, 2).clone()
    return model


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16]
)
def test_reordered_queries_and_keys_are_no_fault_and_hide_none(record, compare, dtype):
    baseline = tiny.llama()
    record("a", baseline, run)
    healthy = interleaved(baseline).to(dtype)
    for path in (None, "layers.1.self_attn.k_proj", "layers.0.mlp.up_proj"):
        model = copy.deepcopy(healthy)
        if path:
            tiny.alter(model.model, path, lambda out: out * 1.3)
        with rope_on_neighbours():
            record("b", model, run)
        report = compare()
        assert blamed(report) == ([f"model.{path}"] if path else [])
        assert path or report.verdict == "within_noise"
    (layer,) = (each for each in report.layers if each.module.endswith("0.self_attn.q_proj"))
    assert "another order" in layer.matched and layer.precision["rel_l2"] == "bound"
    record("b", healthy, run)  # RoPE still turns halves, so the order is a fault
    assert blamed(compare())[0] == "model.layers.0.self_attn.q_proj"


def test_an_extra_output_that_nothing_reads_is_not_excused_as_reordered(record, compare):
    def with_weights(order):
        model = tiny.llama()
        attention = model.model.layers[1].self_attn
        forward = attention.forward

        def returning_weights(*args, **kwargs):
            result = forward(*args, **kwargs)[0]
            return result, order(result.sign())

        attention.forward = returning_weights
        return model

    record("a", with_weights(lambda weights: weights), run)
    record("b", with_weights(lambda weights: weights.flip(-1)), run)
    assert blamed(compare()) == ["model.layers.1.self_attn"]


@pytest.mark.slow
def test_reordered_neurons_are_no_fault_and_are_not_grafted():
    baseline = tiny.llama(num_hidden_layers=2)
    candidate, order = copy.deepcopy(baseline), torch.randperm(192)
    mlp = candidate.model.layers[1].mlp
    for linear in (mlp.gate_proj, mlp.up_proj):
        linear.weight.data = linear.weight.data[order]
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, order]
    assert_passes(isolate(baseline, candidate, run))


def qwen3_vl():
    """Its tower takes the patches of all images as one flat list."""
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = {"vocab_size": 300, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
    vision = {"depth": 2, "num_heads": 4, "patch_size": 4, "out_hidden_size": 64}
    config = transformers.Qwen3VLConfig(
        text_config=sizes | text | {"num_key_value_heads": 2, "rope_parameters": rope},
        vision_config=sizes | vision | {"deepstack_visual_indexes": [0], "initializer_range": 0.05},
        image_token_id=299,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    ids = torch.cat([IDS[:, :4] % 290, torch.full((2, 12), 299), IDS[:, 4:] % 290], 1)
    return model, {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 299).long(),
        "pixel_values": torch.randn(2 * 48, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 8, 6]] * 2),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "part"), [(tiny.llava, "encoder.layers.0.mlp.fc1"), (qwen3_vl, "patch_embed.proj")]
)
def test_an_image_tower_matches_inside_the_model_and_before_it(record_all, compare, build, part):
    model, inputs = build()

    def generate():
        model.generate(**inputs, max_new_tokens=2, do_sample=False)

    record_all("a", lambda: model(**inputs))
    record_all("b", generate)
    assert_passes(compare())
    path = next(path for path, _ in model.named_modules() if path.endswith(part))
    tiny.alter(model, path, lambda out: out * 1.2)
    for name, work in (("before", generate), ("inside", lambda: model(**inputs))):
        record_all(name, work)
        assert blamed(compare("a", name)) == [path]
