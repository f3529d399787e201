import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from layerdiff import compare_tensors, shadow
from layerdiff.capture.hooks import observers
from tests.checks.tiny_models import IDS, build, decode, exercise, flagged
from tests.support.tensors import assert_same_tensors
from tests.zoo.faults import FAULTS

IN_CODE = [
    *("wrong_activation", "stale_kv_at_decode", "all_zero_output", "dropped_k_tile"),
    *("one_bad_row", "residual_scale", "small_gain", "shifted_channels"),
]


@pytest.mark.parametrize("fault", IN_CODE)
def test_only_the_module_at_fault_is_named(fault):
    model = build(dtype=torch.bfloat16)
    culprits = FAULTS[fault](model, 1)
    unchecked = decode(model)
    with shadow(model, "*") as check:
        logits = decode(model)
    assert flagged(check) == culprits and check.failures[0].status == "failed"
    assert torch.equal(logits, unchecked)


def test_a_reference_model_finds_changed_weights_attributes_and_classes():
    class Leaky(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 0.2

    model, reference = build(dtype=torch.bfloat16), build(attention="eager")
    culprits = [n for f in ("int4_weight", "attention_scale") for n in FAULTS[f](model, 0)]
    model.lm_head.__class__ = Leaky
    with shadow(model, reference=reference) as check:
        decode(model)
    assert sorted(flagged(check)) == sorted([*culprits, "lm_head"])


def test_a_hook_is_part_of_its_module_and_an_observer_sees_each_call_once():
    model, seen = build(), []
    model.model.norm.register_forward_hook(lambda module, args, output: seen.append(1))
    model.model.layers[0].mlp.register_forward_pre_hook(lambda module, args: args[0] * 1.01)
    with shadow(model) as check:
        model.lm_head.register_forward_hook(lambda module, args, output: output * 1.001)
        hidden = model(IDS, output_hidden_states=True).hidden_states
    assert flagged(check) == ["model.layers.0.mlp", "lm_head"]
    assert (len(seen), len(hidden)) == (1, 3)


def test_a_fault_inside_a_chosen_module_is_reported_where_it_is():
    model = build()
    culprits = FAULTS["silent_downcast"](model, 1)
    with shadow(model, "mlp") as check:
        decode(model)
    assert flagged(check) == culprits
    assert [r.module for r in check.results if r.passed] == [
        f"model.layers.{i}.mlp" for i in (0, 1)
    ]


@pytest.mark.parametrize("fault", ["dropped_k_tile", "attention_scale"])
def test_replace_removes_the_symptom(fault):
    model, healthy = build(), build()
    culprits = FAULTS[fault](model, 0)
    assert compare_tensors(decode(healthy), decode(model)).rel_l2 > 0.05
    with shadow(model, culprits, mode="replace", reference=healthy) as check:
        logits = decode(model)
    assert flagged(check) == culprits and compare_tensors(decode(healthy), logits).rel_l2 < 1e-5


class Fused(nn.Module):
    """Like vLLM's operators: in place, with a plain twin."""

    gain = 1.0

    def forward(self, x, *, shift):
        return x.add_(shift).mul_(self.gain)

    def forward_native(self, x, *, shift):
        return x + shift


@pytest.mark.parametrize(("gain", "passed"), [(1.0, True), (1.1, False)])
def test_forward_native_gets_keywords_and_untouched_inputs(gain, passed):
    module, x = Fused(), torch.ones(2, 16)
    module.gain = gain
    with shadow(module, mode="replace") as check:
        output = module(x, shift=2)
    assert check.passed == passed and output is x and torch.equal(x, torch.full((2, 16), 3.0))


def test_a_users_function_comes_first():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU())
    references = {"GELU": F.silu, "Linear": lambda module, x: x @ module.weight.T + module.bias}
    with shadow(model, reference=references, classes={"GELU": "B"}) as check:
        model(torch.randn(4, 16))
    (failure,) = check.failures
    assert (failure.module, failure.operator_class) == ("1", "B") and failure.metrics[
        "angle_deg"
    ] > 1


def test_a_static_cache_is_not_advanced_twice():
    model = build()
    with shadow(model) as check:
        logits = exercise(model, cache_implementation="static")
    assert check.passed and not check.skipped
    assert torch.equal(logits, exercise(model, cache_implementation="static"))


def test_training_is_unchanged():
    def train(model):
        torch.manual_seed(1)
        model(torch.randn(8, 16)).square().sum().backward()
        return [*model.buffers(), *(p.grad for p in model.parameters()), torch.rand(1)]

    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Dropout())
    expected = train(copy.deepcopy(model))
    with shadow(model) as check:
        got = train(model)
    assert check.passed and len(check.results) == 5
    assert_same_tensors(got, expected)


def test_a_write_to_outside_state_is_refused():
    total = torch.zeros(1)

    class Counting(nn.Module):
        def forward(self, x):
            total.add_(1)
            return x + 1

    module = Counting()
    with shadow(module) as check:
        module(torch.ones(4))
    assert total == 1 and not check.passed and "writes to state" in check.skipped[0].message


def test_only_the_module_that_makes_nan_is_blamed():
    model = build()
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = math.nan
    with shadow(model) as check:
        decode(model)
    assert flagged(check) == ["model.layers.0.mlp.up_proj"]
    assert "lm_head" in [result.module for result in check.skipped]


def test_an_error_in_the_check_is_no_pass_and_one_in_the_model_gets_through():
    model = nn.Sequential(nn.Linear(4, 4))
    with shadow(model, "Linear", reference=lambda x: 1 / 0) as check:
        assert model(torch.ones(4)).shape == (4,)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(1, 5))
    (result,) = check.results
    assert (result.status, result.passed, result.calls) == ("error", False, 1)
    assert not any(observers.ATTRIBUTE in vars(module) for module in model.modules())


def test_steps_choose_passes():
    model = build()
    with shadow(model, "lm_head", steps="1-") as check:
        decode(model)
    assert check.results[0].calls == 2


def test_bad_arguments_name_the_fix():
    with pytest.raises(ValueError, match='Closest: "lm_head"'):
        shadow(build(), "lm_haed")
    with pytest.raises(ValueError, match='Closest: "replace"'):
        shadow(build(), mode="repalce")


def test_a_checked_model_can_be_copied_and_pickled():
    model = nn.Sequential(nn.Linear(4, 4))
    with shadow(model) as check:
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            clone(torch.ones(4))
    assert not check.results


def test_a_host_that_clears_its_hooks_goes_on():
    model, x = torch.nn.Linear(8, 8), torch.ones(2, 8)
    with shadow(model) as check:
        model._forward_hooks.clear()
        assert torch.equal(model(x), model.forward(x))
    assert check.passed and not check.skipped
