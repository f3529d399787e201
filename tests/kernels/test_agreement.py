"""Every path against the reference in core."""

import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from layerdiff.kernels import Batch, fingerprint
from layerdiff.kernels.tensors import DTYPE_CODES
from layerdiff_core import rows as core
from tests.kernels.reference import as_array, assert_rows, assert_top, finish, summarize
from tests.kernels.strategies import tensors

EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", "60"))
thorough = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@thorough
@given(st.lists(tensors(), min_size=1, max_size=3))
def test_rows_match_the_reference(kernel, cases):
    batch = Batch()
    firsts = [batch.add(tensor, width) for tensor, width in cases]
    rows, _ = finish(batch)
    for (tensor, width), found in zip(cases, np.split(rows, firsts[1:]), strict=True):
        assert_rows(found, as_array(tensor, width))


@thorough
@given(tensors(), st.data())
def test_segments_match_the_reference(kernel, case, data):
    tensor, width = case
    start = data.draw(st.integers(0, width - 1))
    stop = data.draw(st.integers(start + 1, width))
    batch = Batch()
    batch.add_columns(tensor, width, start, stop)
    assert_rows(finish(batch)[0], as_array(tensor, width)[:, start:stop])


@thorough
@given(tensors())
def test_logits_match_the_reference(kernel, case):
    batch = Batch()
    assert batch.add_logits(torch.zeros(2, 3), 3) == 0
    assert batch.add_logits(*case) == 2
    assert_top(finish(batch)[1][2:], as_array(*case))


@pytest.mark.parametrize(
    "dtype", [d for d in DTYPE_CODES if d.is_floating_point and d.itemsize < 4]
)
def test_every_bit_pattern_of_narrow_floats(kernel, dtype):
    codes = torch.arange(256**dtype.itemsize).to(
        torch.uint8 if dtype.itemsize == 1 else torch.int16
    )
    tensor, width = codes.view(dtype), 4 if dtype.itemsize == 1 else 4096
    assert_rows(summarize(tensor, width), as_array(tensor, width))


def test_a_long_pass_with_large_tensors(kernel):
    if kernel == "triton":
        pytest.skip("Too much work for the interpreter.")
    shapes = [(700, 1000), (1, 70_001), *[(50, 1000)] * 3, (3, 5)]
    inputs = [torch.randn(shape) for shape in shapes]
    inputs[0][5, 7], inputs[1][0, -1] = torch.nan, -torch.inf
    batch = Batch()
    firsts = [batch.add(tensor, tensor.shape[1]) for tensor in inputs]
    batch.add_logits(inputs[1], 70_001)
    rows, top = finish(batch)
    for tensor, found in zip(inputs, np.split(rows, firsts[1:]), strict=True):
        assert_rows(found, tensor.numpy())
    assert_top(top, inputs[1].numpy())


def test_a_vast_expanded_view_keeps_its_order(kernel):
    if kernel == "triton":
        pytest.skip("Too much work for the interpreter.")
    base = torch.randn(2, 1, 3, 2000)
    rows = summarize(base.expand(2, 400, 3, 2000), 2000).reshape(2, 400, 3)
    assert_rows(rows[:, -1].reshape(-1), as_array(base, 2000))
    assert (rows["hash"] == rows["hash"][:, :1]).all()


def test_negative_and_conjugate_views(kernel):
    z = torch.randn(3, 40, dtype=torch.complex64)
    for tensor, width in [(z.conj(), 80), (z.conj().imag, 40), (torch._neg_view(z.real + 0), 40)]:
        assert_rows(summarize(tensor, width), as_array(tensor, width))


def test_scalars_take_one_row_and_empty_tensors_none(kernel):
    batch = Batch()
    cases = [
        (torch.ones(0, 4), 4),
        (torch.tensor(2.5), 1),
        (torch.ones(3, 0), 0),
        (torch.ones(1), 1),
    ]
    assert [batch.add(*case) for case in cases] == [0, 0, 1, 1]
    assert batch.add_logits(torch.ones(0, 9), 9) == 0
    rows, top = finish(batch)
    assert rows["max"].tolist() == [2.5, 1] and len(top) == 0


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 9), (1100, 1000)])
def test_a_fingerprint_is_the_summary_of_one_flat_row(kernel, shape):
    weight = torch.nn.Parameter(torch.randn(shape).bfloat16())
    weight = weight.T if shape else weight
    if weight.numel() > 1:
        weight.data[-1, -1] = torch.inf
    expected = core.summarize(weight.detach().float().numpy().reshape(1, -1))[0]
    found = fingerprint(weight)
    assert (found.dtype, found.shape) == ("bfloat16", list(weight.shape))
    assert (int(found.hash, 16), found.nonfinite) == (expected["hash"], expected["posinf"])
    assert found.norm == pytest.approx(expected["norm"], rel=1e-5)
    assert found.buckets == pytest.approx(expected["buckets"], abs=1e-5 * found.norm)
