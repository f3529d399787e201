"""From detections to modules, on small arrays."""

import pytest

from tests.support.evidence import Graph


def layers(errors, inherited=None):
    """A chain of like layers. With `inherited`, each is handed that error instead."""
    graph = Graph()
    node = graph.given(0.01)
    for number, error in enumerate(errors):
        source = node if inherited is None else graph.given(inherited[number])
        node = graph.add(f"layers.{number}.linear", "matrix", [source], error)
    return graph


def causes(graph, **limits):
    found = graph.blame(**limits).suspects_found
    return {int(each.call.label.split(".")[1]): each.cause for each in found}


def test_a_module_that_only_inherits_error_is_not_named():
    assert causes(layers([0.01, 0.1, 0.1, 0.08])) == {1: "gain"}


def test_a_second_fault_is_named_if_it_stands_out_from_the_first():
    assert causes(layers([0.01, 0.05, 0.05, 0.6])) == {1: "gain", 3: "gain"}


def test_later_layers_repeat_a_fault_only_if_they_keep_its_error_up():
    handed = [0.01, 0.05, 0.07, 0.08]
    repeated = {0: "gain", 1: "repeat", 2: "repeat", 3: "repeat"}
    assert causes(layers([0.1, 0.11, 0.12, 0.13], handed)) == repeated
    assert causes(layers([0.1, 0.05, 0.07, 0.08], handed)) == {0: "gain"}


@pytest.mark.parametrize(("error", "named"), [(0.012, 0), (0.021, 12)])
def test_layers_that_are_all_a_little_worse_are_named_together(error, named):
    assert causes(layers([error] * 12, [0.01] * 12)) == dict.fromkeys(range(named), "pooled")


def test_a_wrong_input_is_no_modules_fault():
    graph = Graph()
    graph.add("layers.0.linear", "matrix", [graph.add("layers.0", None, [], 0.3)], 0.3)
    blame = graph.blame()
    assert not blame.suspects_found and [each.node for each in blame.bad_inputs] == graph.nodes[:1]


def test_a_limit_decides_both_ways():
    assert causes(layers([0.01, 0.1]), limits={"layers.1.*": 0.2}) == {}
    assert causes(layers([0.01, 0.014]), limits={"layers.1.*": 0.012}) == {1: "limit"}
