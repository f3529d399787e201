"""Blame's tests of one tensor, on small arrays."""

import numpy as np
import pytest

from layerdiff_analysis.blame.detect.tails import row_tail
from layerdiff_analysis.blame.evidence import Mark
from tests.support.evidence import ROWS, Graph, rows


def wrong_rows(error, kind="matrix", inherited=0.01, after_fault=False, decode=0, **values):
    graph = Graph(decode=decode)
    score = graph.score(
        graph.add("code", kind, [graph.given(inherited)], error, **values), after_fault
    )
    return np.flatnonzero(score.affected).tolist() if score.strength > 1 else []


EVERY_ROW = list(range(ROWS))


def test_healthy_scatter_is_no_fault_and_three_times_the_error_is():
    scatter = np.exp(np.random.default_rng(0).laplace(0, 0.1, ROWS))
    assert wrong_rows(0.01 * scatter) == []
    assert wrong_rows(0.03 * scatter) == EVERY_ROW


def test_copies_of_one_token_are_no_further_evidence():
    """`check` sends each prompt many times, and a head amplifies all its copies alike."""

    def strength(tokens, error):
        graph = Graph()
        graph.tokens["name"] %= tokens
        return graph.score(graph.add("head", "matrix", [graph.given(0.01)], error)).strength

    assert strength(2, 0.026) < 1 < strength(ROWS, 0.026)
    assert strength(2, 0.1) > 1


def test_on_exact_inputs_the_limit_is_tighter():
    """Both have 1.7 times their prediction."""
    assert wrong_rows(0.0056, inherited=0.0) == EVERY_ROW
    assert wrong_rows(0.018) == []


def test_one_row_must_be_much_further_off_than_many():
    assert wrong_rows(rows(0.01, 0.04, at=[7])) == []
    assert wrong_rows(rows(0.01, 0.2, at=[7])) == [7]


def test_rows_that_share_a_phase_or_a_late_stretch_are_pooled():
    scattered, late = list(range(0, ROWS, 8)), list(range(56, ROWS))
    assert wrong_rows(rows(0.01, 0.0245, at=scattered)) == []
    assert wrong_rows(rows(0.01, 0.0245, at=late)) == late
    assert wrong_rows(rows(0.01, 0.032, at=[61, 62, 63])) == []
    assert wrong_rows(rows(0.01, 0.032, at=[61, 62, 63]), decode=3) == [61, 62, 63]


@pytest.mark.parametrize(("peak", "found"), [(3.0, [7, 30]), (12.0, [])])
def test_a_product_may_amplify_a_few_rows_only_if_a_factor_has_a_large_element(peak, found):
    graph = Graph()
    factors = [graph.given(0.01), graph.given(0.01, peak=peak)]
    score = graph.score(graph.add("product", "gated", factors, rows(0.014, 0.18, at=[7, 30])))
    assert (np.flatnonzero(score.affected).tolist() if score.strength > 1 else []) == found


def test_limits_are_wider_behind_a_fault_and_behind_an_input_that_is_far_off():
    assert wrong_rows(0.3, inherited=0.1) == EVERY_ROW
    assert wrong_rows(0.3, inherited=0.1, after_fault=True) == []
    assert wrong_rows(12.0, inherited=2.0, after_fault=True) == []


def test_a_steady_gain_shows_below_the_noise_but_a_rounded_constant_does_not():
    assert wrong_rows(0.016, log_ratio=0.012) == EVERY_ROW
    assert wrong_rows(0.016, log_ratio=0.012 + np.resize([-0.05, 0.05], ROWS)) == []
    assert wrong_rows(0.006, "scaling", inherited=0.0, log_ratio=0.006) == []


def test_zeros_and_nan_are_faults_whatever_was_inherited():
    zeros = {"log_ratio": -np.inf, "marks": Mark.ALL_ZERO}
    assert wrong_rows(1.0, inherited=1.0, **zeros) == EVERY_ROW
    assert wrong_rows(rows(1.0, np.inf, at=[4]), inherited=1.0) == [4]


def test_a_row_that_was_routed_elsewhere_is_excused():
    assert wrong_rows(rows(0.01, 1.0, at=[4]), marks=rows(0, Mark.EXCUSED, at=[4])) == []


@pytest.mark.parametrize(("error", "is_fault"), [(0.2, False), (0.35, True)])
def test_large_scores_excuse_much_but_not_broken_attention(error, is_fault):
    graph = Graph()
    sources = [graph.given(0.02, size=8.0) for _ in range(3)]
    assert (graph.score(graph.add("attention", "mixing", sources, error)).strength > 1) == is_fault


def test_attention_weights_that_are_far_off_are_no_broken_result():
    graph = Graph()
    weights = graph.add("attention", "mixing", [graph.given(0.03, size=8.0) for _ in range(3)], 0.4)
    weights.site.main = False
    assert graph.score(weights).strength <= 1


@pytest.mark.parametrize("bad", [1, 4, 16])
def test_healthy_rows_pass_the_tail_no_more_often_than_its_chance(bad):
    draws = np.sort(np.random.default_rng(0).laplace(size=(4000, ROWS)), axis=1)[:, -bad]
    assert np.mean(draws > row_tail(bad, ROWS, 0.05)) <= 0.06
    assert np.mean(draws > row_tail(bad, ROWS, 0.05) - 1) > 0.05
