import numpy as np
import pytest

from layerdiff_core.format.sketch import moved, squared_norm
from layerdiff_core.naming import anonymous_names, bidirectional_names, chain_names, seed_name
from layerdiff_core.numerics import formulas
from layerdiff_core.rows import summarize


def estimated_over_true(errors, bands=True):
    rows = summarize(errors.astype(np.float32))
    estimate = squared_norm(rows["buckets"], errors.shape[1], rows["bands"] if bands else None)
    return np.sqrt(estimate.sum() / np.square(errors).sum())


@pytest.mark.parametrize("width", [5, 31, 32, 64, 576, 4096])
@pytest.mark.parametrize("bands", [True, False])
def test_the_estimate_is_unbiased_and_counts_an_offset_once(width, bands):
    noise = np.random.default_rng(width).standard_normal((2000, width))
    assert estimated_over_true(noise, bands) == pytest.approx(1, abs=0.015)
    assert estimated_over_true(noise + 3, bands) == pytest.approx(1, abs=0.015)


def test_bands_see_offsets_that_buckets_miss():
    halves = np.repeat([[1.0, -1.0]], 2048, axis=1)
    assert estimated_over_true(halves, bands=False) < 0.05
    assert estimated_over_true(halves) == pytest.approx(1, abs=0.01)
    one_head = np.zeros((1, 4096))
    one_head[:, 640:768] = 1
    assert estimated_over_true(one_head, bands=False) < 0.25
    assert estimated_over_true(one_head) == pytest.approx(0.52, abs=0.03)


def test_sketches_of_parts_join_into_the_sketch_of_the_whole():
    row = np.random.default_rng(0).standard_normal((3, 200)).astype(np.float32)
    left, right = (summarize(part)["buckets"] for part in (row[:, :77], row[:, 77:]))
    np.testing.assert_allclose(left + moved(right, 77), summarize(row)["buckets"], atol=1e-5)


@pytest.mark.parametrize("error", [1e-9, 0.01, 3.0])
def test_angle_and_cosine_follow_from_norms(error):
    reference, candidate = np.array([1.0, 0.0]), np.array([1.0, error])
    ratio = np.linalg.norm(candidate) / np.linalg.norm(reference)
    assert formulas.angle_deg(error, ratio) == pytest.approx(np.degrees(np.arctan(error)), rel=1e-6)
    assert formulas.cosine(error, ratio) == pytest.approx(1 / ratio)


def test_stored_names_and_hashes_never_change():
    assert chain_names(seed_name(), [1, 2]) == [14391569723723578669, 13879760140920699350]
    assert bidirectional_names(seed_name(), [1, 2])[1] == 708348723399135001
    assert anonymous_names(1, "dump", 0, 1) == [16274798559411047145]
    assert summarize(np.array([[1.5, -2.0, np.nan]], np.float32))["hash"][0] == 16448871147837063168
