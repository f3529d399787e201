"""Checks, analysis hooks and the debugger all see module calls through one wrapper."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from layerdiff import check_ops, perturb, shadow
from layerdiff.capture.hooks import observers
from layerdiff.recorder import session
from layerdiff_core.rows import summarize

CHECKS = [shadow, perturb, check_ops]


def test_the_recording_encloses_observers_and_observers_enclose_hooks(record):
    model, order = nn.Identity(), []

    def observer(name):
        def observe(module, call, args, kwargs):
            order.append(name)
            output = call()
            order.append(name)
            return output + 1

        return observe

    model.register_forward_pre_hook(lambda *_: order.append("before"))
    stops = [session.observe(observer("old"), model), session.observe(observer("everywhere"))]
    stops.append(session.observe(observer("new"), model))
    model.register_forward_hook(lambda *_: order.append("after"))
    try:
        ((item, call),) = record(lambda: model(torch.zeros(4)), model).calls()
    finally:
        for stop in stops:
            stop()
    assert order == ["everywhere", "new", "old", "before", "after", "old", "new", "everywhere"]
    expected = summarize(torch.full((1, 4), 3.0).numpy())
    assert item.rows_of(call.outputs[0][1])["hash"].item() == expected["hash"].item()
    assert model(torch.zeros(1)).item() == 0


@pytest.mark.parametrize("start", CHECKS)
def test_a_copy_or_a_pickle_of_a_checked_model_is_plain(start):
    model = nn.Sequential(nn.Linear(4, 4))
    with start(model) as check:
        data = pickle.dumps(model)
        assert b"layerdiff." not in data
        for other in (copy.deepcopy(model), pickle.loads(data)):
            other(torch.ones(4))
        assert not check.results
        model(torch.ones(4))
    assert check.passed and observers.ATTRIBUTE not in vars(model)


@pytest.mark.parametrize("start", CHECKS)
def test_a_check_that_is_never_stopped_goes_with_its_model(start):
    model = nn.Sequential(nn.Linear(4, 4))
    check = weakref.ref(start(model).start())
    gc.collect()
    model(torch.ones(4))
    assert check().passed
    del model
    gc.collect()
    assert check() is None


@pytest.mark.parametrize("start", CHECKS)
def test_a_check_leaves_the_fused_transformer_layer_its_bits(start):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    inputs = torch.randn(2, 9, 32)
    with torch.no_grad():
        plain = model(inputs)
        with start(model) as check:
            assert torch.equal(model(inputs), plain)
    assert check.passed


@pytest.mark.parametrize("start", CHECKS)
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_check_goes_on_after_the_model_raises(start, error):
    model, errors = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), [error]

    def fail(*_):
        if errors:
            raise errors.pop()

    model[1].register_forward_pre_hook(fail)
    with start(model) as check:
        with pytest.raises(error):
            model(torch.ones(4))
        assert torch._C._len_torch_dispatch_stack() == 0
        model(torch.ones(4))
    assert check.passed and "1" in {result.module for result in check.results}
