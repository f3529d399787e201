import contextlib
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from layerdiff import check_ops, register_reference, shadow
from tests.checks.tiny_models import build, decode, flagged
from tests.support.tensors import assert_same_tensors
from tests.zoo.faults import FAULTS

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")


@contextlib.contextmanager
def overridden(**kernels):
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name.replace("__", "."), kernel, "CPU")
    try:
        yield
    finally:
        library._destroy()


def short_product(left, right):
    return torch.bmm(left[None, :, :-8], right[None, :-8])[0]


def failed_ops(check):
    return {(result.op, result.status) for result in check.failures}


def test_an_overridden_kernel_is_named_with_its_module(tmp_path):
    model, log = build(dtype=torch.bfloat16), tmp_path / "ops.jsonl"
    with overridden(silu=F.gelu), check_ops(log=log, skip="cat") as check:
        decode(model)
    assert failed_ops(check) == {("aten.silu.default", "failed")}
    assert flagged(check) == [f"model.layers.{layer}.mlp.act_fn" for layer in (0, 1)]
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [line["module"] for line in lines if line["status"] == "failed"] == flagged(check)
    assert lines[0]["inputs"][0]["shape"] == [1, 38, 96] and lines[-1]["status"] == "skipped"


X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
WRONG = {
    "mm": (short_product, lambda: X @ X.T),
    "gelu_": (lambda x, approximate="none": x.relu_(), lambda: torch.ops.aten.gelu_(X.clone())),
    "tanh__out": (lambda x, out: out.copy_(x), lambda: torch.tanh(X, out=torch.empty_like(X))),
    "add__Tensor": (lambda a, b, alpha=1: a - b, lambda: X + X.flip(0)),
    "mul__Tensor": (lambda a, b: a + b, lambda: X * X),
    "abs": (lambda x: x.clamp_min(0), lambda: X.abs()),
    "sub__Tensor": (lambda a, b, alpha=1: torch.zeros_like(a), lambda: X - X.flip(0)),
    "_softmax": (lambda x, dim, widen: x.sigmoid(), lambda: X.softmax(-1)),
    "argmax": (lambda x, dim=None, keepdim=False: x.argmin(dim), lambda: X.argmax(-1)),
    "native_layer_norm": (
        lambda x, *rest: (x - x.mean(-1, True), x.mean(-1, True), x.mean(-1, True)),
        lambda: F.layer_norm(X, [64]),
    ),
    "rms_norm": (lambda x, *rest: x * 1.0, lambda: F.rms_norm(X, [64])),
}


@pytest.mark.parametrize("name", WRONG)
def test_the_reference_avoids_the_overridden_kernel(name):
    kernel, use = WRONG[name]
    with check_ops() as healthy:
        use()
    with overridden(**{name: kernel}), check_ops() as check:
        use()
    assert healthy.passed
    assert [(op.split(".")[1], s) for op, s in failed_ops(check)] == [
        (name.split("__")[0], "failed")
    ]


def test_a_right_override_passes():
    with overridden(silu=lambda x: x * x.sigmoid()), check_ops() as check:
        F.silu(X)
    assert check.passed


class EngineWeight(torch.nn.Parameter):
    """As vLLM's weights are."""


@torch.inference_mode()
def test_a_large_product_is_sampled():
    left, right = torch.randn(300, 64), torch.randn(64, 500)
    weight = EngineWeight(right.T, requires_grad=False)
    with check_ops(max_elements=2000) as healthy:
        F.linear(left, weight, right[0]).add_(1).softmax(-1).mean(-1)
        heads = left.view(1, 6, 50, 64)
        F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], enable_gqa=True)
    with overridden(mm=short_product), check_ops(max_elements=2000) as check:
        left @ right
    # Older torch has no fused kernel for grouped heads on a CPU, and runs four operators for it.
    is_fused = any("attention" in result.op for result in healthy.results)
    assert healthy.passed and len(healthy.results) == (5 if is_fused else 8) and not healthy.skipped
    assert failed_ops(check) == {("aten.mm.default", "failed")}


def test_in_place_out_and_random_operators_run_once():
    def work():
        torch.manual_seed(0)
        x = torch.randn(4, 8).mul_(2)
        return torch.add(x, torch.rand(8), out=torch.empty(0)), x, torch.rand(1)

    with check_ops() as check:
        got = work()
    assert_same_tensors(got, work())
    assert {r.op for r in check.results if r.passed} == {"aten.mul_.Tensor", "aten.add.out"}
    assert sum(r.calls for r in check.skipped if r.message == "it is random") == 3


def test_the_budget_and_the_skip_list_are_counted():
    with check_ops(calls=2, skip="aten::cos") as check:
        for _ in range(5):
            X.sin(), X.cos(), X[0].sin()
    assert [(r.op, r.calls) for r in check.results] == [("aten.sin.default", 4)]
    assert {r.op: r.calls for r in check.skipped} == {"aten.cos.default": 5, "aten.sin.default": 6}


@torch.library.custom_op("layerdiff_test::double", mutates_args=("out",))
def double(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x * 2)


@pytest.mark.parametrize(
    ("reference", "statuses"),
    [
        (None, []),
        (lambda out, x: out.copy_(x + x), ["passed"]),
        (lambda out, x: out.copy_(x * 3), ["failed"]),
        (lambda out, x: 1 / 0, ["error"]),
    ],
)
def test_a_custom_operator_needs_a_reference(reference, statuses):
    out = torch.zeros_like(X)
    register_reference(double, reference)
    with check_ops() as check:
        double(out, X)
    register_reference(double, None)
    assert [result.status for result in check.results] == statuses and torch.equal(out, X * 2)
    assert bool(check.skipped) == (reference is None) and check.passed == (statuses == ["passed"])


def replay(result, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["replay.py", *arguments])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(Path(result.reproducer) / "replay.py"))
    return ended.value.code


def test_a_reproducer_keeps_strides(tmp_path, monkeypatch):
    def ignores_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).sigmoid() * x

    with overridden(silu=ignores_strides):
        with check_ops(reproducers=tmp_path) as check:
            F.silu(X[:, ::2])
        assert replay(check.failures[0], monkeypatch) == 1
    assert replay(check.failures[0], monkeypatch) == 0


def faulty_model():
    model = build()
    FAULTS["shifted_channels"](model, 0)
    return model


def test_a_modules_reproducer(tmp_path, monkeypatch):
    model = faulty_model()
    with shadow(model, "mlp", reproducers=tmp_path) as check:
        decode(model)
    assert replay(check.failures[0], monkeypatch, f"{__name__}:faulty_model") == 1
    assert replay(check.failures[0], monkeypatch, "tests.checks.tiny_models:build") == 0
