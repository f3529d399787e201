import csv
import random

import pytest
import torch
from torch import nn

from layerdiff import perturb
from layerdiff.tools.checks.perturb_check import MODES
from layerdiff.tools.checks.perturbations import add_noise, bit_noise
from tests.checks.tiny_models import IDS, build, decode, flagged

X = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))


class Kernel(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def naive_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt()


def stable_norm(x):
    centered = x - x.mean(-1, keepdim=True)
    return centered * (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def unshifted_softmax(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def running_sum(x):
    total = torch.zeros(len(x), dtype=torch.bfloat16)
    for column in x.unbind(-1):
        total += column
    return total


def run(function, x, **options):
    model = nn.Sequential(Kernel(function), nn.Identity())
    with perturb(model, **options) as check:
        output = model(x)
    assert check.results and "error" not in [result.status for result in check.results], str(check)
    return check, output


NUMERICAL = [mode for mode in MODES if mode != "no_change"]


@pytest.mark.parametrize("mode", NUMERICAL)
@pytest.mark.parametrize("x", [X + 1000, (X + 30).bfloat16()], ids=["float32", "bfloat16"])
def test_variance_from_the_mean_of_squares(mode, x):
    assert flagged(run(naive_norm, x, mode=mode)[0]) == ["0"]
    assert run(stable_norm, x, mode=mode)[0].passed


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("level", ["module", "op"])
def test_unshifted_softmax(mode, level):
    x = (X * 5).half()
    assert flagged(run(unshifted_softmax, x, mode=mode, level=level)[0]) == ["0"]
    assert run(lambda x: x.softmax(-1), x, mode=mode, level=level)[0].passed


@pytest.mark.parametrize("mode", ["improve_precision", "to_cpu", "change_value"])
@pytest.mark.parametrize("mean", [1, 0.7], ids=["drifts", "stalls"])
def test_half_precision_running_sum(mode, mean):
    x = (mean + X / 10).bfloat16()
    assert flagged(run(running_sum, x, mode=mode)[0]) == ["0"]
    assert run(lambda x: x.sum(-1), x, mode=mode)[0].passed


def test_sums_in_a_changing_order():
    def atomic_sum(x):
        return x[:, random.sample(range(512), 512)].sum(-1)

    (failure,) = run(atomic_sum, X, mode="no_change")[0].failures
    assert failure.module == "0" and "from one run to the next" in failure.message


def test_noise_is_nondeterminism_and_dropout_is_not():
    assert flagged(run(lambda x: x + torch.randn_like(x) / 100, X, mode="no_change")[0]) == ["0"]
    assert run(nn.functional.dropout, X, mode="no_change")[0].passed


def test_instance_forwards_and_hooks_are_what_is_perturbed():
    model = nn.Sequential(nn.Identity(), Kernel(lambda x: x + 1000), nn.Identity(), nn.Identity())
    inner, seen = model[2].forward, []
    model[0].register_forward_hook(lambda module, args, output: naive_norm(output))
    model[2].forward = lambda x: naive_norm(inner(x))
    model[3].register_forward_hook(lambda *ignored: seen.append(1))
    with perturb(model, mode="bit_noise") as check:
        model(X + 1000)
    assert flagged(check) == ["0", "2"] and seen == [1]


def test_fix_sends_the_precise_result_and_the_csv_names_the_call(tmp_path):
    x = (1 + X / 10).bfloat16()
    check, output = run(running_sum, x, handler="fix", log=tmp_path / "free.csv")
    assert flagged(check) == ["0"] and torch.equal(output, x.float().sum(-1).bfloat16())
    with (tmp_path / "free.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["api_name"], row["pert_mode"], row["dtype"]) == (
        "0",
        "improve_precision",
        "bfloat16",
    )
    with pytest.raises(ValueError, match="improve_precision or to_cpu"):
        run(running_sum, x, handler="fix", mode="bit_noise")


@torch.library.custom_op("layerdiff_test::coarse", mutates_args=())
def coarse(x: torch.Tensor) -> torch.Tensor:
    return (x + 256) - 256


class CoarseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return coarse(gradient)


def test_fix_at_operator_level():
    check, output = run(coarse, X.bfloat16(), level="op", handler="fix")
    assert [r.op for r in check.failures] == ["layerdiff_test.coarse.default"]
    assert torch.allclose(output, X.bfloat16(), atol=1e-4)


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_an_unstable_gradient_shows_in_the_backward_stage_only(level, stage):
    model, x = Kernel(CoarseGradient.apply), X.bfloat16().requires_grad_()
    with perturb(model, level=level, stage=stage) as check:
        model(x).backward(x.detach())
    assert [r.status for r in check.failures] == ["failed"] * (stage == "backward")
    assert check.results and torch.equal(x.grad, coarse(x.detach()))


def test_preheat_learns_from_healthy_calls_only():
    model = Kernel(naive_norm)
    with perturb(model, mode="bit_noise", preheat=2) as check:
        for x in (X, X + 1000, X + 1000, X):
            model(x)
    assert (check.results[0].calls, check.results[0].failed_calls) == (4, 2)


@pytest.mark.parametrize("change", [add_noise, bit_noise])
def test_noise_does_not_round_away(change):
    assert (change(X.bfloat16()) != X.bfloat16()).float().mean() > 0.99


@pytest.mark.parametrize("mode", MODES)
def test_a_healthy_bfloat16_model_passes(mode):
    model = build(dtype=torch.bfloat16)
    with perturb(model, mode=mode) as check:
        logits = decode(model, IDS[:1, :39])
    assert check.passed and torch.equal(logits, decode(model, IDS[:1, :39]))
