"""An excuse covers only its own modules, tokens, size and shape."""

import pytest
import torch
from torch import nn

from layerdiff_core.models.verdict import PASSES
from tests.support import tiny_models as tiny
from tests.verdicts.lab import against, judge, record

IDS = torch.cat([tiny.ids(32, seed) for seed in range(2)])


def forward(model):
    model(IDS)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 64) / 8)

    def forward(self, x):
        scores = x @ self.weight.T
        return scores, *scores.softmax(-1).topk(2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 64, 64) / 80)

    def forward(self, x, shares, chosen):
        return torch.einsum("btd,btkde,btk->bte", x, self.weight[chosen], shares)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = Gate(), Experts()

    def forward(self, x):
        return x + self.experts(x, *self.gate(x)[1:])


def drifting_pair(router_at=None):
    """48 permutations in bfloat16. Each adds 0.4% in one direction, which alone is no fault."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64, bias=False) for _ in range(48)]
    for layer in layers:
        layer.weight.data = torch.eye(64).roll(3, 0)
    parts = [*layers[:router_at], Routed(), *layers[router_at:]] if router_at else layers
    model = nn.Sequential(nn.Embedding(512, 64), *parts).bfloat16()
    baseline, healthy = record(model, forward), record(model, forward)
    for layer in layers:
        layer.register_forward_hook(
            lambda _, __, out: (out.float() + 0.004 * out.float().roll(1, -1)).bfloat16()
        )
    return baseline, healthy, record(model, forward)


def test_drift_is_excused_only_by_what_explains_it():
    baseline, healthy, drifting = drifting_pair()
    for limits in ({}, {"no_such_module": 0.5}, {"40": 0.5}):
        assert against(judge(baseline, drifting, limits=limits)) == ["drift"], limits
    assert against(judge(baseline, drifting, noise=healthy)) == ["drift"]
    assert judge(baseline, drifting, limits={"*": 0.25}).verdict in PASSES
    assert judge(baseline, drifting, noise=drifting).verdict in PASSES


@pytest.mark.parametrize("router_at", [8, 44])
def test_a_router_flip_does_not_excuse_the_other_tokens(router_at):
    baseline, _, drifting = drifting_pair(router_at)
    report = judge(baseline, drifting)
    assert any("choices of experts" in note for note in report.notes)
    assert against(report) == ["drift"]


def test_a_limit_does_not_excuse_one_row_that_is_far_beyond_it():
    model, path = tiny.llama(num_hidden_layers=2), "model.layers.1.mlp.down_proj"
    baseline, gain = record(model, forward), torch.full((*IDS.shape, 1), 1.01)
    tiny.alter(model, path, lambda out: out * gain)
    assert judge(baseline, record(model, forward), limits={path: 0.05}).verdict in PASSES
    gain[1, 20] = 2
    (culprit,) = judge(baseline, record(model, forward), limits={path: 0.05}).culprits
    assert (culprit.module, culprit.first_position) == (path, 20)


@pytest.mark.parametrize("in_weights", [True, False])
def test_a_noise_run_excuses_random_error_and_no_steady_gain(in_weights):
    model = tiny.llama(num_hidden_layers=2, hidden_size=128)
    quantized, path = tiny.rounded(model, levels=7), "model.layers.1.mlp.down_proj"
    baseline, noise = record(model, forward), record(quantized, forward)
    assert judge(baseline, record(tiny.rounded(model, levels=8), forward), noise).verdict in PASSES
    if in_weights:
        quantized.get_submodule(path).weight.data *= 1.2
    else:
        tiny.alter(quantized, path, lambda out: out * 1.2)
    report = judge(baseline, record(quantized, forward), noise)
    assert {r.facts["module"] for r in report.reasons if r.kind in ("fault", "doubt")} == {path}
