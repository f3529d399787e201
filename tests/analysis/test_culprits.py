import pytest
import torch
from torch import nn

from layerdiff_core.models.report import CompareOptions
from tests.support import tiny_models as tiny
from tests.support.forked import compare

TOKENS = tiny.ids(32)
LINEAR = "model.layers.1.mlp.down_proj"


def serve(model):
    return lambda: tiny.in_chunks(model, TOKENS, [24] + [1] * 8)


def blamed(report):
    return [culprit.module for culprit in report.culprits]


def at_rows(rows, change):
    def altered(out):
        if out.shape[1] > 1:
            out[:, rows] = change(out[:, rows])
        return out

    return altered


def from_row(start):
    return lambda out: (
        out.roll(1, -1)
        if out.shape[1] == 1
        else at_rows(slice(start, None), lambda x: x.roll(1, -1))(out)
    )


SYMPTOMS = {
    "constant gain of 2.00": (lambda out: out * 2, 0),
    "all zeros": (torch.zeros_like, 0),
    "same offset on every token": (
        lambda out: out + torch.linspace(-1, 2, 96).sin().to(out.dtype),
        0,
    ),
    "first NaN or Inf": (at_rows([5, 11], lambda x: x * torch.inf), 5),
    "one token": (at_rows(9, lambda x: -x), 9),
    "decode only": (lambda out: out.roll(1, -1) if out.shape[1] == 1 else out, 24),
    "from position 14": (from_row(14), 14),
}


@pytest.mark.parametrize("words", SYMPTOMS)
def test_the_explanation_follows_the_evidence(record, words):
    change, position = SYMPTOMS[words]
    model = tiny.llama()
    half = tiny.cast(model, torch.bfloat16)
    tiny.alter(half, LINEAR, change)
    report = compare(record(serve(model)), record(serve(half)))
    (culprit,) = report.culprits
    assert (culprit.module, culprit.first_position) == (LINEAR, position)
    assert words in culprit.explanation
    assert not [other for other in SYMPTOMS if other != words and other in culprit.explanation]
    assert report.capture_hint == f"LAYERDIFF_FULL={LINEAR}"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_is_noise(record, dtype):
    model = tiny.llama()
    report = compare(record(serve(model)), record(serve(tiny.cast(model, dtype))))
    assert (report.verdict, report.culprits) == ("within_noise", [])
    assert any(d.kind == "weight" and d.note == "cast only" for d in report.differences)
    assert report.output.top1_agreement > 0.8


def test_own_code_belongs_to_the_parent_and_faults_come_in_order(record):
    model = tiny.llama()
    baseline = record(serve(model))
    model.model.layers[0].self_attn.scaling *= 1.02
    tiny.alter(model, "model.layers.2", lambda out: out * 1.01)
    assert blamed(compare(baseline, record(serve(model)))) == [
        "model.layers.0.self_attn",
        "model.layers.2",
    ]


def test_a_wrapped_module_keeps_its_name(record):
    model = tiny.llama()
    baseline = record(serve(model))
    mlp = model.model.layers[1].mlp
    mlp.down_proj = nn.Sequential(mlp.down_proj, nn.Tanh())
    report = compare(baseline, record(serve(model)))
    assert blamed(report) == [LINEAR]
    assert f"{LINEAR}.1" in report.coverage.modules_candidate_only


def test_changed_weights_are_named_even_below_the_noise(record):
    model = tiny.llama()
    half = tiny.cast(model, torch.bfloat16)
    half.get_submodule(LINEAR).weight.data *= 1.02
    report = compare(record(serve(model)), record(serve(half)))
    assert blamed(report) == [LINEAR]
    assert "weights differ" in report.culprits[0].explanation
    assert f"{LINEAR}.weight" in [difference.key for difference in report.differences]


def test_wrong_positions_are_blamed_on_their_maker(record):
    model = tiny.llama()
    baseline = record(lambda: model(TOKENS))
    inner = model.model.forward
    model.model.forward = lambda **kw: inner(
        **kw | {"position_ids": torch.arange(32)[None] * 2, "attention_mask": torch.ones(1, 32)}
    )
    assert blamed(compare(baseline, record(lambda: model(TOKENS)))) == ["model"]


@pytest.mark.parametrize("layers", [1, 3])
def test_a_fault_in_every_layer_is_one_finding_and_a_lone_one_stays_alone(record, layers):
    model = tiny.llama()
    baseline = record(serve(model))
    planted = [f"model.layers.{n}.self_attn.k_proj" for n in range(layers)]
    for path in planted:
        tiny.alter(model, path, lambda out: out.bfloat16().float())
    report = compare(baseline, record(serve(model)))
    assert blamed(report) == planted
    title = "model.layers.*.self_attn.k_proj (3 layers)" if layers == 3 else planted[0]
    assert [finding.title for finding in report.findings] == [title]


def test_later_layers_that_hide_in_the_first_ones_error_are_not_cleared(record):
    model = tiny.llama()
    baseline = record(serve(model))
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = torch.nn.functional.gelu
    (culprit,) = compare(baseline, record(serve(model))).culprits
    assert (culprit.module, culprit.signs[-1]) == ("model.layers.0.mlp.act_fn", "may_repeat")


def test_zeros_are_named_behind_any_error(record):
    model = tiny.llama()
    baseline = record(serve(model))
    planted = ["model.layers.0.mlp.down_proj", "model.layers.2.self_attn.v_proj"]
    tiny.alter(model, planted[0], lambda out: out.roll(1, -1) * 5)
    tiny.alter(model, planted[1], torch.zeros_like)
    assert blamed(compare(baseline, record(serve(model)))) == planted


def quantized(model):
    model = tiny.cast(model, torch.float32)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            step = module.weight.data.abs().amax(1, keepdim=True) / 127
            module.weight.data = (module.weight.data / step).round() * step
    return model


def test_a_known_good_run_replaces_the_floor(record):
    model = tiny.llama()
    int8 = quantized(model)
    baseline, accepted = record(serve(model)), record(serve(int8))
    int8.set_attn_implementation("eager")
    again = record(lambda: int8(TOKENS))
    assert compare(baseline, again).verdict == "regression"
    assert compare(baseline, again, noise=accepted).verdict == "within_noise"
    tiny.alter(int8, LINEAR, lambda out: out + 0.2 * out.roll(1, -1))
    assert blamed(compare(baseline, record(serve(int8)), noise=accepted)) == [LINEAR]


def test_a_users_limit_decides_both_ways(record):
    model = tiny.llama()
    baseline, half = record(serve(model)), record(serve(tiny.cast(model, torch.bfloat16)))
    tight = CompareOptions(limits={"model.embed_tokens": 1e-4})
    assert blamed(compare(baseline, half, options=tight)) == ["model.embed_tokens"]
    tiny.alter(model, LINEAR, lambda out: out * 1.01)
    faulty = record(serve(model))
    assert (
        compare(baseline, faulty, options=CompareOptions(limits={"*.down_proj": 0.02})).verdict
        == "within_noise"
    )
    assert blamed(
        compare(baseline, faulty, options=CompareOptions(limits={"*.down_proj": 0.005}))
    ) == [LINEAR]


class LoopedExperts(nn.Module):
    """The older style: the block picks experts in its own code, and each expert is a module."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(96, 8, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(96, 64), nn.SiLU(), nn.Linear(64, 96)) for _ in range(8)
        )

    def forward(self, hidden):
        rows = hidden.flatten(0, 1)
        weights, chosen = self.gate(rows).softmax(-1).topk(2)
        out = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            tokens, place = torch.where(chosen == number)
            if len(tokens):
                out.index_add_(0, tokens, expert(rows[tokens]) * weights[tokens, place, None])
        return out.view_as(hidden)


def mixture(style):
    if style != "looped":
        model = tiny.mixtral()
        model.set_experts_implementation(style)
        return model
    model = tiny.llama()
    for layer in model.model.layers:
        layer.mlp = LoopedExperts()
    return model


@pytest.mark.parametrize("style", ["eager", "grouped_mm", "looped"])
def test_router_flips_are_noise_and_a_broken_expert_is_named(record, style):
    model, tokens = mixture(style), tiny.ids(200)
    half = tiny.cast(model, torch.bfloat16)
    baseline = record(lambda: tiny.in_chunks(model, tokens, [190] + [1] * 10))
    report = compare(baseline, record(lambda: tiny.in_chunks(half, tokens, [190] + [1] * 10)))
    assert report.verdict == "within_noise", report.culprits
    block = next(layer for layer in report.layers if layer.module == "model.layers.2.mlp")
    assert block.worst_row_rel_l2 > 0.3, "no router flipped, so this shows nothing"

    experts = half.model.layers[1].mlp.experts
    if style == "looped":
        tiny.alter(experts, "3.2", lambda out: out * 2)
    else:
        experts.down_proj.data[3] *= 2
    (culprit,) = compare(baseline, record(lambda: half(tokens))).culprits
    if style == "looped":
        assert culprit.module == "model.layers.1.mlp.experts.3.2"
    else:
        assert culprit.module == "model.layers.1.mlp.experts"
        assert "expert 3" in culprit.explanation


def test_a_router_that_chooses_wrongly_is_named(record):
    model = tiny.mixtral()
    baseline = record(lambda: model(TOKENS))
    router = model.model.layers[1].mlp.gate
    router.register_forward_hook(lambda module, args, out: (*out[:2], (out[2] + 1) % 8))
    assert blamed(compare(baseline, record(lambda: model(TOKENS)))) == ["model.layers.1.mlp.gate"]
