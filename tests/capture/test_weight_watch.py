import pytest
import torch
from torch import nn

from layerdiff.capture.model.weight_watch import WeightWatch


class EngineParameter(nn.Parameter):
    """Like vLLM's, it has a `__torch_function__` and no dispatch of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


@pytest.mark.parametrize("kind", [nn.Parameter, EngineParameter])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_update_of_a_weight_is_reported_once(kind, transposed):
    model, watch = nn.Sequential(nn.Linear(8, 4), nn.LazyLinear(4)), WeightWatch()
    model[0].weight = kind(torch.randn(8, 4).t() if transposed else torch.randn(4, 8), False)
    assert watch.look(model)() == watch.look(model)() == []
    model[0].weight.data.copy_(torch.randn(4, 8))  # as a loader writes, with no count of writes
    assert (watch.look(model)(), watch.look(model)()) == (["0.weight"], [])
