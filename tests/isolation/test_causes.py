import copy

import pytest
import torch

from benchmarks.causes.mistakes import MISTAKES, causes_of
from benchmarks.causes.planted import FAULTS, named_cause
from layerdiff import isolate
from layerdiff.kernels.weights.quantization import find_grid
from tests.libraries.onnx_files import quietly
from tests.support import tiny_models as tiny


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault[0]}-{fault[1]}")
def test_the_cause_is_named(fault):
    assert named_cause(fault, torch.bfloat16) == fault[0]


# CI runs one of each kind of evidence: terms, steps, weights, attention and attributes.
_IN_CI = (
    "rank_stabilized_scale_is_ignored",
    "kernel_adds_one_to_zero_points",
    "head_is_untied",
    "sinks_are_dropped",
    "softcap_on_scores_is_dropped",
    "chunks_are_merged_in_base_two",
    "routing_scale_is_left_at_one",
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.slow if n in _IN_CI else pytest.mark.sweep)
        for n in MISTAKES
    ],
)
def test_a_real_mistake_gets_its_cause_or_none(name):
    with quietly():
        causes = causes_of(MISTAKES[name], torch.float32)
    assert [cause.pattern for cause in causes] == list(MISTAKES[name].true[:1])


def test_a_trial_leaves_the_candidate_as_it_was():
    baseline = tiny.llama(num_hidden_layers=1)
    candidate, ids = copy.deepcopy(baseline), tiny.ids(16)
    norm = candidate.model.norm
    norm.weight.data += 1
    weight = norm.weight
    (culprit,) = isolate(baseline, candidate, lambda model: model(ids)).culprits
    assert culprit.causes[0].pattern == "scaled_weights"
    assert norm.weight is weight and (weight == 2).all()


@pytest.mark.parametrize(("group", "top"), [(32, 7), (64, 3), (64, 127)])
def test_a_grid_is_found_in_weights_that_came_from_bfloat16(group, top):
    """Their groups often share a scale, which makes a larger group look right."""
    groups = torch.randn(16, 576 // group, group, generator=torch.Generator().manual_seed(0))
    groups = groups.bfloat16().float()
    scales = groups.abs().amax(2, keepdim=True) / top
    grid = find_grid(((groups / scales).round() * scales).flatten(1).numpy())
    assert grid.group == group and 1 / grid.step == pytest.approx(1.8 * top, rel=0.15)
