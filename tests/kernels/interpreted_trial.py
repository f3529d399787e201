"""Run by test_triton.py, under Triton's interpreter."""

import pytest
import torch

from layerdiff.kernels import fingerprint
from layerdiff.kernels.choice import compile_ahead
from layerdiff.kernels.gpu import triton_summarizer, triton_trial
from layerdiff.kernels.weights import fingerprints
from layerdiff_core import notices
from tests.kernels.reference import assert_rows, summarize


@pytest.fixture
def launches(monkeypatch):
    """Starts from no trials. Holds the number of rows of each launch, and can spoil launches."""

    class Launches(list):
        spoil = staticmethod(lambda results: None)

    def launch(self, tensor, results, *arguments, **options):
        real(self, tensor, results, *arguments, **options)
        seen.append(len(tensor))
        seen.spoil(results)

    seen, kernels, real = Launches(), {}, triton_trial.FusedKernel.launch
    monkeypatch.setenv("LAYERDIFF_KERNEL", "triton")
    monkeypatch.setattr(triton_trial.FusedKernel, "launch", launch)
    for module in (triton_summarizer, triton_trial):
        monkeypatch.setattr(module, "KERNELS", kernels)
    monkeypatch.setattr(notices, "_warned", set())
    return seen


def check_a_pass():
    tensor = torch.randn(2, 100)
    assert_rows(summarize(tensor, 100), tensor.numpy())


def crash(results):
    raise RuntimeError("no driver")


def test_real_tensors_are_fused_only_after_the_trial(launches, capsys):
    check_a_pass()
    assert launches == [4, 4]
    check_a_pass()
    assert launches == [4, 4, 2]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda results: results[0, 0].add_(1), "results differ"),
        (lambda results: results[3, 9].zero_(), "results differ"),
        (crash, "no driver"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_never_used(launches, capsys, spoil, reason):
    launches.spoil = spoil
    check_a_pass(), check_a_pass()
    assert set(launches) == {4}
    assert capsys.readouterr().err.count(reason) == 1


def test_a_launch_that_fails_later_loses_nothing(launches, capsys):
    check_a_pass()
    launches.spoil = crash
    check_a_pass(), check_a_pass()
    assert launches == [4, 4, 2]
    assert "no driver" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", sorted(triton_trial.FLOAT8, key=str), ids=str)
def test_a_float8_weight_takes_one_launch(launches, monkeypatch, capsys, dtype):
    weight = torch.randn(256, 250).to(dtype).t()  # as vLLM stores it
    expected = fingerprint(weight)
    assert launches == [4, 4, 2 * fingerprints._FUSED_PIECE], capsys.readouterr().err
    monkeypatch.setenv("LAYERDIFF_KERNEL", "torch")
    found = fingerprint(weight)
    assert (found.hash, found.norm) == (expected.hash, pytest.approx(expected.norm, rel=1e-5))


def test_no_kernel_compiles_after_the_engine_has_loaded(launches):
    compile_ahead(torch.device("cpu"))
    launches.clear()
    check_a_pass()
    assert launches == [2]  # no trial
