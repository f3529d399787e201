import math
import re

import pytest
import torch

from layerdiff import assert_close, diagnose_mismatch
from layerdiff.exact import MismatchError, mismatch


def test_the_examples_are_the_worst_and_the_printed_tolerances_pass():
    reference = torch.ones(4, 6)
    candidate = reference.clone()
    candidate[0, :] += 0.1
    candidate[3, 2] = 3
    result = diagnose_mismatch(reference, candidate, examples=2)
    assert (result.findings, result.mismatched, result.examined) == (["tolerance"], 7, 24)
    assert result.worst[0] == ((3, 2), 1, 3, 2) and len(result.worst) == 2
    assert result.reference.norm == pytest.approx(math.sqrt(24)) and "\n" not in str(result)
    atol, rtol = re.search(r"pass with atol=(\S+) or rtol=([^;]+)", str(result)).groups()
    assert_close(reference, candidate, atol=float(atol))
    assert_close(reference, candidate, rtol=float(rtol))
    assert not diagnose_mismatch(reference, candidate, atol=0.98 * float(atol)).passed


def test_all_zero_output_fails_even_inside_the_tolerance():
    with pytest.raises(MismatchError, match=r"^gemm: the candidate is all zero") as raised:
        assert_close(torch.full((8,), 1e-3), torch.zeros(8), name="gemm")
    assert raised.value.mismatch.findings == ["all_zero"]
    assert_close(torch.zeros(8), torch.zeros(8))


def test_the_allowed_share_never_covers_nan():
    reference, candidate = torch.ones(100), torch.ones(100)
    candidate[5] = 2
    assert_close(reference, candidate, max_err_ratio=0.05)
    candidate[5] = math.nan
    with pytest.raises(AssertionError, match="NaN or Inf"):
        assert_close(reference, candidate, max_err_ratio=0.05)
    assert_close(candidate, candidate, equal_nan=True)
    assert_close([-math.inf, 1], [-math.inf, 1])


def test_different_shapes_are_a_finding():
    with pytest.raises(MismatchError, match=r"shapes differ.*\[2, 3\].*\[3, 2\]"):
        assert_close(torch.ones(2, 3), torch.ones(3, 2))


def test_sampling_does_not_line_up_with_the_rows():
    reference = torch.ones(1000, 10)
    candidate = reference.clone()
    candidate[:, 7] = 2
    result = diagnose_mismatch(reference, candidate, sample=1000)
    assert result.sampled and result.examined == 1000 and "sampled" in str(result)
    assert result.err_ratio == pytest.approx(0.1, abs=0.03) and result.worst[0].at[1] == 7


def test_a_pass_is_not_diagnosed(monkeypatch):
    monkeypatch.delattr(mismatch, "diagnose_mismatch")
    assert assert_close(torch.ones(3), torch.ones(3)) is None
