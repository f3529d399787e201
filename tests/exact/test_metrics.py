import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import spatial, special, stats

from layerdiff import compare_tensors
from layerdiff.exact import ShapeError
from layerdiff.exact.blocks import BLOCK_COLUMNS


def noisy_pair(shape, noise=0.1, seed=0):
    generator = np.random.default_rng(seed)
    reference = generator.standard_normal(shape)
    return reference, reference + noise * generator.standard_normal(shape)


@pytest.mark.parametrize("shape", [(50,), (3, 5, 40), (3, 2500, 12), (2, BLOCK_COLUMNS + 77)])
def test_metrics_match_scipy_however_the_tensor_is_split(shape):
    reference, candidate = noisy_pair(shape)
    result = compare_tensors(torch.tensor(reference), torch.tensor(candidate))
    r, c = reference.reshape(-1, shape[-1]), candidate.reshape(-1, shape[-1])
    p, q, d = special.softmax(r, 1), special.softmax(c, 1), c - r
    cosines = (r * c).sum(1) / np.linalg.norm(r, axis=1) / np.linalg.norm(c, axis=1)
    tops = zip(np.argsort(-r)[:, :8], np.argsort(-c)[:, :8], strict=True)
    expected = {
        "rel_l2": np.linalg.norm(d) / np.linalg.norm(r),
        "snr_db": 10 * np.log10((r**2).sum() / (d**2).sum()),
        "cosine": 1 - spatial.distance.cosine(r.ravel(), c.ravel()),
        "rel_diff": 1 - 2 * (r * c).sum() / (r**2 + c**2).sum(),
        "max_abs": np.abs(d).max(),
        "mean_abs": np.abs(d).mean(),
        "max_rel": np.abs(d / r).max(),
        "err_ratio": 1 - np.isclose(c, r, rtol=1e-2, atol=1e-2).mean(),
        "angle_deg": np.degrees(np.arccos(cosines)).mean(),
        "kl": stats.entropy(p, q, axis=1).mean(),
        "js": (spatial.distance.jensenshannon(p, q, axis=1) ** 2).mean(),
        "topk": np.mean([len(set(a) & set(b)) / 8 for a, b in tops]),
    }
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected, rel=1e-8)
    assert result.ipd == pytest.approx(result.median_row_rel_l2, rel=0.35)
    assert "\n" not in str(result)


def test_ipd_with_real_consumer_rows():
    reference, candidate = noisy_pair((6, 20))
    queries = np.random.default_rng(1).standard_normal((9, 20))
    norms = [np.linalg.norm(x @ queries.T, axis=1) for x in (candidate - reference, reference)]
    result = compare_tensors(reference, candidate, probes=torch.tensor(queries))
    assert result.ipd == pytest.approx(np.mean(norms[0] / norms[1]))
    with pytest.raises(ShapeError, match=r"\[count, 20\]"):
        compare_tensors(reference, candidate, probes=queries.T)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 4), st.integers(1, 40), st.floats(0, 3), st.integers(-900, 900))
def test_bounds_symmetry_and_scale_invariance(rows, width, noise, exponent):
    reference, candidate = noisy_pair((rows, width), noise, seed=width)
    forth, back = compare_tensors(reference, candidate), compare_tensors(candidate, reference)
    assert -1 <= forth.cosine <= 1 and forth.kl >= 0 and 0 <= forth.js <= math.log(2)
    assert (forth.js, forth.rel_diff) == pytest.approx((back.js, back.rel_diff))
    scaled = compare_tensors(reference * 2.0**exponent, candidate * 2.0**exponent)
    assert (scaled.rel_l2, scaled.ipd) == pytest.approx((forth.rel_l2, forth.ipd))


def test_a_tiny_angle_survives():
    result = compare_tensors([1.0, 0.0], [1.0, 1e-10])
    assert result.angle_deg == pytest.approx(math.degrees(1e-10), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_ulp_distance_counts_across_binades_and_zero(dtype):
    start = torch.tensor([2.0, 0.0], dtype=dtype)
    up, down = (torch.full_like(start, sign * math.inf) for sign in (1, -1))
    above = start.nextafter(up).nextafter(up)
    for index in range(2):
        assert compare_tensors(start.nextafter(down)[index], above[index]).max_ulp == 3


def test_zeros_and_empty_tensors():
    zeros, ones = torch.zeros(2, 4), torch.ones(2, 4)
    same = compare_tensors(zeros, zeros)
    assert (same.rel_l2, same.snr_db, same.cosine, same.angle_deg, same.ipd) == (
        0,
        math.inf,
        1,
        0,
        0,
    )
    dead = compare_tensors(ones, zeros)
    assert (dead.rel_l2, dead.snr_db, dead.cosine) == (1, 0, 0)
    assert compare_tensors(zeros, ones).rel_l2 == math.inf
    empty = compare_tensors(torch.zeros(0, 4), torch.zeros(0, 4))
    assert empty.grade() is None and "nothing was compared" in str(empty)


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_shared_masks_are_left_out(mask):
    reference, candidate = (torch.tensor(x).float() for x in noisy_pair((3, 30)))
    plain = compare_tensors(reference[:, :20], candidate[:, :20])
    reference[:, 20:] = candidate[:, 20:] = mask
    masked = compare_tensors(reference, candidate)
    assert (masked.rel_l2, masked.kl, masked.js) == pytest.approx(
        (plain.rel_l2, plain.kl, plain.js)
    )
    assert masked.special_shared == 30 and compare_tensors(reference, reference).equal


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_nonfinite_value_on_one_side_is_an_infinite_error(bad):
    result = compare_tensors([1.0, 2.0, 3.0, 4.0], [1.0, 2.0, 3.0, bad])
    assert (result.rel_l2, result.max_abs, result.kl) == (math.inf,) * 3
    assert (result.err_ratio, result.equal, result.grade()) == (0.25, False, "fail")


def test_probabilities_get_no_second_softmax_and_few_experts_a_smaller_k():
    p, q = [0.7, 0.2, 0.1, 0, 0, 0, 0, 0], [0.1, 0.2, 0.7, 0, 0, 0, 0, 0]
    result = compare_tensors(p, q, probabilities=True)
    assert result.kl == pytest.approx(stats.entropy(p, q))
    assert (result.k, result.topk) == (2, 0.5)


def test_other_kinds_of_tensor():
    values = torch.tensor([[1.0, 2.0], [0.0, 4.0]], requires_grad=True)
    for other in (
        values.to(torch.float8_e4m3fn),
        values.long(),
        values.to_sparse(),
        values.tolist(),
    ):
        assert compare_tensors(values, other).equal
    assert compare_tensors(torch.tensor([3 + 4j]), np.array([3 + 5j])).rel_l2 == pytest.approx(0.2)
    with pytest.raises(ShapeError, match=r"\(2, 2\).*\(4,\)"):
        compare_tensors(values, values.flatten())
    with pytest.raises(TypeError, match="candidate is a str"):
        compare_tensors(values, "text")


def test_memory_does_not_grow_with_the_tensor():
    def peak(rows):
        reference = np.ones((512, rows), np.float32).T
        tracemalloc.start()
        compare_tensors(reference, reference, probes=1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4096) < 1.1 * peak(1024)
