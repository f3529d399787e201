import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from layerdiff import check_ops, perturb, shadow
from tests.checks.tiny_models import NAMES, build, decode, exercise

CHECKS = [
    shadow,
    functools.partial(check_ops, calls=1),
    functools.partial(perturb, mode="bit_noise"),
]
CASES = [
    pytest.param(name, dtype, marks=marks)
    for dtype, marks in (
        ("bfloat16", ()),
        ("float16", pytest.mark.slow),
        ("float32", pytest.mark.sweep),
    )
    for name in NAMES
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_nothing_is_flagged_and_nothing_changes(name, dtype):
    model = build(name, getattr(torch, dtype), "eager" if dtype == "float16" else None)
    expected = exercise(model)
    for make in CHECKS:
        with make(model) as check:
            logits = exercise(model)
        assert check.passed and len(check.results) > 10, str(check)
        assert torch.equal(logits, expected)


class Sinusoid(nn.Module):
    def forward(self, x):
        angles = torch.arange(8000, 8000 + x.shape[1])[:, None] * 0.9 ** torch.arange(32.0)
        return x / 100 + angles.sin().to(x.dtype)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerDecoderLayer(32, 4, 32, batch_first=True)

    def forward(self, x):
        return self.layer(x, x)


LAYERS = {
    "sinusoid": Sinusoid,
    "lstm": lambda: nn.LSTM(32, 32),
    "decoder": Decoder,
    "convolution": lambda: nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 8, 3)),
        nn.GroupNorm(2, 8),
        nn.MaxPool1d(2),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("autocast", [False, True])
def test_torch_layers_in_training(name, autocast, monkeypatch):
    if autocast and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM would raise
    model, x = LAYERS[name](), torch.randn(2, 6, 32)

    def run():
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=autocast):
            return model(x)[0]

    for make in (*CHECKS, perturb):
        with make(model) as check:
            output = run()
        assert check.passed, str(check)
        assert torch.equal(output, run())


def test_a_model_that_runs_on_other_threads():
    model = build()
    for make in CHECKS:
        with make(model) as check, ThreadPoolExecutor(2) as pool:
            outputs = list(pool.map(decode, [model, model]))
        assert check.passed, str(check)
        assert all(torch.equal(output, decode(model)) for output in outputs)


@pytest.mark.slow
def test_a_compiled_part_is_left_alone():
    part = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.GELU()), backend="eager", fullgraph=True)
    model, x = nn.Sequential(part, nn.Linear(8, 8)), torch.randn(2, 8)
    for make in CHECKS:
        with make(model) as check:
            output = model(x)
        assert check.passed, str(check)
        assert torch.equal(output, model(x))
