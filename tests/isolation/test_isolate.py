import copy
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from layerdiff import isolate
from layerdiff_cli import main
from layerdiff_client import Client
from layerdiff_core import render
from layerdiff_core.errors import LayerdiffError
from tests.libraries.quantized import torchao
from tests.support import tiny_models as tiny

IDS = tiny.ids(32)


@torch.inference_mode()
def work(model):
    tiny.in_chunks(model, IDS, [28, 1, 1, 1, 1])


def each(part, layers=4):
    return [f"model.layers.{layer}.{part}" for layer in range(layers)]


def blamed(report):
    return [culprit.module for culprit in report.culprits]


@torch.no_grad()
def kl(baseline, candidate):
    p, q = (model(IDS).logits.double().log_softmax(-1) for model in (baseline, candidate))
    return float((p.exp() * (p - q)).sum(-1).mean())


def int4(weight, shift=0):
    groups = weight.detach().view(len(weight), -1, 32)
    scales = groups.abs().amax(2, keepdim=True) / 7
    return ((groups / scales).round() * scales.roll(shift, 1)).view_as(weight)


@pytest.mark.parametrize("build", [tiny.llama, tiny.mixtral])
def test_a_healthy_pair_has_no_culprit_and_is_left_as_it_was(build):
    baseline = build()
    candidate = tiny.cast(baseline, torch.bfloat16)
    candidate.set_attn_implementation("eager")
    state, logits = copy.deepcopy(candidate.state_dict()), candidate(IDS).logits
    report = isolate(baseline, candidate, work)
    assert (report.verdict, report.culprits) == ("within_noise", [])
    assert torch.equal(candidate(IDS).logits, logits)
    torch.testing.assert_close(candidate.state_dict(), state, rtol=0, atol=0)
    assert not baseline._forward_pre_hooks and all(p.grad is None for p in baseline.parameters())


def test_a_small_fault_in_every_layer_is_named_in_each_and_stored():
    baseline = tiny.llama(num_hidden_layers=4).bfloat16()
    candidate = copy.deepcopy(baseline)
    for path in each("mlp.down_proj"):
        tiny.alter(
            candidate, path, lambda out: out * (1 + 0.01 * torch.randn_like(out.float())).to(out)
        )
    report = isolate(baseline, candidate, work)
    assert blamed(report) == each("mlp.down_proj")
    errors = {layer.module: layer.own_error for layer in report.layers if layer.own_error}
    assert errors == pytest.approx(dict.fromkeys(each("mlp.down_proj"), 0.01), rel=0.2)
    assert report.proof.kl_after == 0 < report.proof.kl_before and not report.proof.unexplained
    assert all(not culprit.causes for culprit in report.culprits)
    assert "no known pattern" in render.text(report, width=10_000)
    with Client() as client:
        assert client.compare("isolate-baseline", "isolate-candidate") == report
        assert client.compare("isolate-candidate", "isolate-baseline").verdict == "inconclusive"


def test_harm_and_proof_match_whole_logits():
    baseline = tiny.llama()
    candidate = copy.deepcopy(baseline)
    tiny.alter(candidate, "model.layers.1.self_attn.v_proj", lambda out: out * 1.1)
    report = isolate(baseline, candidate, work)
    (harm,) = (layer.harm for layer in report.layers if layer.module in blamed(report))
    assert report.proof.kl_before == pytest.approx(kl(baseline, candidate), rel=0.01)
    assert harm == pytest.approx(kl(baseline, candidate), rel=0.02)


@pytest.mark.parametrize("library", ["rounded", pytest.param("torchao", marks=pytest.mark.slow)])
def test_quantization_is_accepted_and_a_bug_in_it_is_not(library):
    baseline = tiny.llama(num_hidden_layers=4)
    candidate, broken = copy.deepcopy(baseline), "model.layers.2.mlp.down_proj"
    linears = {p: m for p, m in candidate.named_modules() if p.endswith("_proj")}
    if library == "torchao":
        candidate = torchao(baseline, "Int8WeightOnly")
    else:
        for linear in linears.values():
            linear.weight.data = int4(linear.weight)
    honest = isolate(baseline, candidate, work, expect="quantization")
    assert (honest.verdict, honest.culprits) == ("within_noise", [])
    assert "quantization" in [difference.key for difference in honest.differences]
    mixed = copy.deepcopy(candidate)
    for path in honest.recommendation.modules:
        mixed.set_submodule(path, baseline.get_submodule(path))
    assert honest.recommendation.kl_after == pytest.approx(kl(baseline, mixed), rel=0.02)
    assert honest.recommendation.kl_after < honest.recommendation.kl_before
    if library == "rounded":
        linears[broken].weight.data = int4(baseline.get_submodule(broken).weight, shift=1)
        assert blamed(isolate(baseline, candidate, work, expect="quantization")) == [broken]


def test_a_model_with_no_tokens():
    baseline, images = tiny.vit(), torch.randn(2, 3, 32, 32)
    candidate, before = copy.deepcopy(baseline), images.clone()
    paths = [path for path, _ in candidate.named_modules() if path.endswith("layernorm_after")]
    for path in paths:
        tiny.alter(candidate, path, lambda out: out + 0.1)
    report = isolate(baseline, candidate, lambda model: model(images))
    assert blamed(report) == paths and torch.equal(images, before)
    assert report.proof.rel_l2_after < 1e-5 < report.proof.rel_l2_before


def test_other_tokens_and_no_work_are_errors():
    baseline = tiny.llama()
    candidate = copy.deepcopy(baseline)
    with pytest.raises(LayerdiffError, match="no shared tokens"):
        isolate(
            baseline,
            candidate,
            lambda model: model(tiny.ids(16, seed=(model is baseline and 5) or 6)),
        )
    with pytest.raises(LayerdiffError, match="ran no torch model"):
        isolate(baseline, candidate, lambda model: None)


SCRIPT = """
import os, torch
from layers import Norm
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(50, 64), Norm(), torch.nn.Linear(64, 64), Norm(),
                            torch.nn.Linear(64, 50))
model(torch.arange(24)[None])
"""
NORM = """
import torch
class Norm(torch.nn.Module):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + {}).rsqrt()
"""


@pytest.mark.slow
def test_two_commands_and_the_reproducer(tmp_path, capsys):
    script = tmp_path / "run.py"
    script.write_text(SCRIPT)
    for name, epsilon in (("good", 1e-6), ("bad", 0.1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "layers.py").write_text(NORM.format(epsilon))

    def under(name, path):
        return shlex.join(["env", f"PYTHONPATH={tmp_path / name}", sys.executable, str(path)])

    words = ["isolate", "--baseline-command", under("good", script), "--candidate-command"]
    assert main([*words, under("bad", script), "--json"]) == 1
    culprits = json.loads(capsys.readouterr().out)["culprits"]
    assert [(c["module"], c["causes"][0]["pattern"]) for c in culprits] == [
        ("1", "epsilon"),
        ("3", "epsilon"),
    ]
    replay = Path(culprits[1]["reproducer"]) / "replay.py"
    codes = [subprocess.call(under(name, replay), shell=True) for name in ("bad", "good")]
    assert codes == [1, 0]
    assert main([*words, "echo broken; exit 7"]) == 2
    assert "broken" in capsys.readouterr().err
