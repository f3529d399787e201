import pytest
import torch

from layerdiff import get_tensor_info


def test_it_describes_a_tensor_and_leaves_print_options_alone():
    before = str(torch.linspace(0, 1, 500))
    info = get_tensor_info(torch.arange(6.0).reshape(2, 3).T.requires_grad_())
    for field in (
        "shape=torch.Size([3, 2]) dtype=torch.float32 device=cpu stride=(1, 3) requires_grad=True",
        "min=0.0 max=5.0 mean=2.5 values=[0.0, 3.0, 1.0, 4.0, 2.0, ...]",
    ):
        assert field in info
    assert str(torch.linspace(0, 1, 500)) == before


@pytest.mark.parametrize(
    ("value", "part"),
    [
        (torch.tensor([1, float("nan"), -float("inf"), 3]), "max=3.0 mean=2.0 nan=1 inf=1"),
        (torch.full((4,), 6e4, dtype=torch.float16), "mean=60000.0"),
        (torch.ones(2).to(torch.float8_e4m3fn), "mean=1.0"),
        (torch.tensor([True, False]), "mean=0.5"),
        (torch.tensor(3), "values=[3]"),
        (torch.empty(0, 2), "min=None"),
        (torch.ones(2, device="meta"), "unreadable"),
        (torch.eye(2).to_sparse(), "sparse_coo"),
        (None, "value=None"),
        (list(range(10_000)), "..."),
    ],
)
def test_it_takes_any_value(value, part):
    info = get_tensor_info(value)
    assert part in info and "\n" not in info and len(info) < 400
