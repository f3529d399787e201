"""Each host program observes the same with the agent off and on."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

from layerdiff_core.events import Loss
from tests.host.programs import PROGRAMS, mlp
from tests.support.recorded import reset_agent


def comparable(value):
    if isinstance(value, torch.Tensor):
        values = value.detach().double().numpy().tobytes()
        return value.dtype, value.shape, value.requires_grad, values
    if isinstance(value, nn.Module):
        attributes = [(path, sorted(vars(part))) for path, part in value.named_modules()]
        return attributes, comparable(list(value.state_dict().items()))
    return [comparable(item) for item in value] if isinstance(value, (list, tuple)) else value


def observe(program):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    try:
        result = comparable(program())
    except Exception as error:
        result = repr(error)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return result, modes, torch.get_rng_state().tolist(), random.random(), np.random.random()


@pytest.mark.parametrize("kernel", ["native", "torch"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_host_sees_no_difference(record, capsys, name, kernel):
    reset_agent()
    alone, seen = observe(PROGRAMS[name]), []
    assert isinstance(alone[0], str) == (name == "a_layer_raises")
    run = record(lambda: seen.append(observe(PROGRAMS[name])), KERNEL=kernel)
    assert seen == [alone]
    raised = [Loss(reason="RuntimeError", raised=1)] * (name == "a_layer_raises")
    assert run.events("loss") == raised
    assert "Error" not in capsys.readouterr().err
    assert run.passes or name in ("empty_batch", "vmap_and_grad")


@pytest.mark.parametrize(
    ("name", "root"),
    [
        ("wav2vec2", "Wav2Vec2Model"),
        ("dynamic_quantization", "Sequential"),
        ("weight_norm_and_orthogonal", "Sequential"),
    ],
)
def test_what_works_on_weights_is_not_the_model(record, name, root):
    run = record(PROGRAMS[name])
    assert {item.root for item in run.passes} == {event.root for event in run.events("model")}
    assert {item.root for item in run.passes} == {root}
    assert [item.step for item in run.passes] == list(range(len(run.passes)))


def test_torchscript_gets_its_advice(record, capsys):
    record(PROGRAMS["torchscript"])
    assert "before torch.jit.script or trace" in capsys.readouterr().err


def test_a_blocked_import_leaves_the_description_whole(record, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    run = record(lambda: mlp()(torch.ones(4, 16)))
    assert len(run.events("model")[0].weights) == 4
    assert "flash_attn" not in run.events("environment")[0].values
