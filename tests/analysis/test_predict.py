"""Blame's prediction, on small arrays."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from layerdiff_analysis.blame.evidence import Mark
from layerdiff_analysis.blame.noise import NOISE
from tests.support.evidence import ROUNDOFF, WIDTH, Graph, rows


def test_a_row_inherits_its_worst_source_and_adds_one_kernels_rounding():
    graph = Graph()
    sources = [graph.given(rows(0.01)), graph.given(rows(0.0, 0.03, at=[5]))]
    node = graph.add("linear", "matrix", sources, 0.01)
    expected = graph.expected()
    assert expected.usual[node.site.id] == approx(rows(0.01, 0.03, at=[5]))
    assert expected.evidence.floor[node.site.id] == approx(0.84 * ROUNDOFF)
    coarser = graph.expected(replace(NOISE, one_rounding=0.84))
    assert coarser.evidence.floor[node.site.id] == approx(1.68 * ROUNDOFF)


@pytest.mark.parametrize(
    ("kind", "size", "weight_gain", "amplification"),
    [
        ("matrix", 0.25, WIDTH**0.5, 4),  # it nearly cancels this input
        ("matrix", 4.0, WIDTH**0.5, 1),
        ("matrix", 1e-4, WIDTH**0.5, NOISE.most_amplification),
        ("scaling", 0.5, 1.0, 2),
        ("elementwise", 0.25, 0.0, 2),
        ("convolution", 0.125, 1.0, 8),
        ("gated", 1.0, 0.0, 2**0.5),
    ],
)
def test_code_that_shrinks_the_signal_amplifies_the_error(kind, size, weight_gain, amplification):
    graph = Graph()
    node = graph.add("code", kind, [graph.given(0.01)], 0.01, size, weight_gain=weight_gain)
    assert graph.expected().usual[node.site.id] == approx(0.01 * amplification)


def test_a_norm_brings_out_the_error_of_a_tiny_row():
    """That row's error was measured against an eighth of the usual row, four times its own size."""
    graph = Graph()
    node = graph.add("norm", "scaling", [graph.given(0.01, size=rows(1, 1 / 32, at=[3]))], 0.01)
    assert graph.expected().usual[node.site.id] == approx(rows(0.01, 0.04, at=[3]))


def test_attention_inherits_from_earlier_rows_only():
    graph = Graph()
    node = graph.add("attention", "mixing", [graph.given(rows(0.0, 0.5, at=[9]))], 0.01)
    expected, at = graph.expected(), node.site.id
    assert not expected.worst[at, :9].any() and expected.worst[at, 9:] == approx(0.5)
    assert expected.usual[at, 24] == approx(0.5 / 25**0.5)


def test_large_scores_amplify_the_error_of_queries_and_keys_but_not_of_values():
    def inherited(errors):
        graph = Graph()
        sources = [graph.given(error, size=4.0) for error in errors]
        node = graph.add("attention", "mixing", sources, 0.01)
        expected = graph.expected()
        assert expected.evidence.has(Mark.SHARP, node.site.id).all()
        return expected.usual[node.site.id]

    assert inherited([0.01, 0, 0]) == approx(0.08)
    assert inherited([0, 0, 0.01]) == approx(0.01)


def test_rounding_grows_with_hidden_modules_one_huge_element_and_position():
    def floor(**traits):
        graph = Graph()
        node = graph.add("code", "matrix", [graph.given(0.0)], 0.0, **traits)
        return graph.expected().evidence.floor[node.site.id]

    assert floor(uncompared_modules=4) == approx(floor() * 3.4)
    assert floor(peak=WIDTH**0.5) == approx(ROUNDOFF)
    assert floor(roundoff_per_position=1e-3) - floor() == approx(np.arange(64) * 1e-3, abs=1e-7)


def test_the_bound_of_a_product_is_reached_where_the_error_meets_the_peak():
    rng = np.random.default_rng(0)
    gate, up = rng.normal(size=(2, WIDTH))
    gate[0], up[0] = 0.0, 12.0
    wrong = gate + 0.01 * np.linalg.norm(gate) * (np.arange(WIDTH) == 0)
    error = np.linalg.norm((wrong - gate) * up) / np.linalg.norm(gate * up)
    graph = Graph()
    factors = [
        graph.given(e, size=np.sqrt(np.mean(x**2)), peak=abs(x).max())
        for e, x in ((0.01, gate), (0.0, up))
    ]
    node = graph.add("product", "gated", factors, error, np.sqrt(np.mean((gate * up) ** 2)))
    assert error > 0.1 and graph.expected().bound[node.site.id] == approx(error, rel=1e-5)


def test_a_nan_in_one_input_row_leaves_all_of_attentions_rows_unjudged():
    graph = Graph()
    source = graph.given(rows(0.01, np.inf, at=[40]))
    linear, attention = (graph.add(kind, kind, [source], 0.01) for kind in ("matrix", "mixing"))
    judged = graph.expected().judged
    assert np.flatnonzero(~judged[linear.site.id]).tolist() == [40]
    assert not judged[attention.site.id].any()
