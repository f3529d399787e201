"""Settings that would be silently misread."""

import pytest
import torch
from torch import nn

from layerdiff_core.config.globs import RuleError
from layerdiff_core.config.steps import Steps
from layerdiff_core.format import limits
from tests.support.matching import ids


def test_an_include_rule_that_matches_nothing_is_named(record, llama, capsys):
    run = record(lambda: llama(ids(4)), INCLUDE="*.mlp, *.dwon_proj, !layers:1")
    assert {call.module for _, call in run.calls()} == {"model.layers.0.mlp"}
    [line] = [line for line in capsys.readouterr().err.splitlines() if "matches no" in line]
    assert "'*.dwon_proj' matches no module of LlamaForCausalLM. Closest: down_proj." in line


@pytest.mark.parametrize(
    ("text", "plain"),
    [("1,000-2,000", "1000-2000"), ("1,500 - 2,500", "1500 - 2500"), ("5, 10,000-", "5, 10000-")],
)
def test_a_comma_inside_a_step_number_is_refused(text, plain):
    with pytest.raises(RuleError, match=f"leave it out of a number: {plain}"):
        Steps.parse(text)


def test_a_list_of_steps_is_still_a_list():
    assert [n for n in range(2000) if n in Steps.parse("0,100,200-201")] == [0, 100, 200, 201]


def test_tags_beyond_the_limit_are_named(record, capsys):
    tags = ",".join(f"t{n}" for n in range(limits.TAGS + 2))
    record(lambda: nn.ReLU()(torch.ones(2)), TAGS=tags)
    assert "the 2 from 't64' on are left out" in capsys.readouterr().err


def test_a_pass_of_too_many_calls_names_the_limit(record, llama, capsys, monkeypatch):
    monkeypatch.setattr(limits, "LAYOUT_CALLS", 10)
    record(lambda: llama(ids(4)))
    assert "more calls than the limit of 10. It made" in capsys.readouterr().err
