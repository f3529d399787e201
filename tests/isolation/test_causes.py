import pytest
import torch

from benchmarks.causes import FAULTS, named_cause


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault[0]}-{fault[1]}")
def test_the_cause_is_named(fault):
    assert named_cause(fault, torch.bfloat16) == fault[0]
