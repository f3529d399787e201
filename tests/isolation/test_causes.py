import pytest
import torch

from benchmarks.causes import FAULTS, named_cause
from layerdiff.kernels.quantization import find_grid


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault[0]}-{fault[1]}")
def test_the_cause_is_named(fault):
    assert named_cause(fault, torch.bfloat16) == fault[0]


@pytest.mark.parametrize(("group", "top"), [(32, 7), (64, 3), (64, 127)])
def test_a_grid_is_found_in_weights_that_came_from_bfloat16(group, top):
    """Their groups often share a scale, which makes a larger group look right."""
    groups = torch.randn(16, 576 // group, group, generator=torch.Generator().manual_seed(0))
    groups = groups.bfloat16().float()
    scales = groups.abs().amax(2, keepdim=True) / top
    grid = find_grid(((groups / scales).round() * scales).flatten(1).numpy())
    assert grid.group == group and 1 / grid.step == pytest.approx(1.8 * top, rel=0.15)
