import pytest
import torch

import layerdiff
from layerdiff import add_analysis_hook, analysis_results, set_analysis_hook, shadow
from layerdiff.tools.analysis_hooks import KEPT_RESULTS, analyze
from tests.checks.tiny_models import IDS, build, decode


@pytest.fixture(autouse=True)
def no_hooks_left():
    yield
    layerdiff.clear_analysis_hooks()
    analysis_results(clear=True)


def test_under_shadow_a_hook_sees_the_reference():
    model, calls = build(dtype=torch.bfloat16), []
    add_analysis_hook(lambda call: 1 / 0)
    set_analysis_hook(calls.append, "layers:1&self_attn")
    add_analysis_hook(
        lambda call: (call.output - call.reference).abs().max(), "lm_head", name="gap"
    )
    with shadow(model):
        decode(model)
    first = calls[0]
    assert [call.step for call in calls] == [0, 1, 2]
    assert (first.tag, first.layer, first.name) == ("shadow", 1, "model.layers.1.self_attn")
    assert first.kwargs["hidden_states"].shape == first.reference[0].shape == (1, 38, 64)
    assert first.reference[0].dtype == torch.float32
    assert [(r.hook, r.module, 0 < r.value < 0.1) for r in analysis_results()] == [
        ("gap", "lm_head", True)
    ] * 3


def test_on_a_recorded_model_numbers_become_metrics(record):
    model = build()
    add_analysis_hook(lambda call: {"peak": call.output.max(), "tag": call.tag}, "lm_head")
    peaks = []

    def work():
        peaks.append(model(IDS).logits.max().item())
        with shadow(model, "lm_head"):
            model(IDS)

    recorded = record(work)
    model(IDS)
    assert [result.value["tag"] for result in analysis_results()] == ["record", "shadow"]
    metrics = [(m.name, m.module, m.step, m.value) for m in recorded.events("metric")]
    assert metrics == [("peak", "lm_head", step, peaks[0]) for step in (0, 1)]
    assert [(e.module, e.status) for e in recorded.events("check")] == [("lm_head", "passed")]
    assert len(recorded.calls("lm_head")) == 2


def test_a_hook_that_raises_warns_once(capsys):
    def broken(call):
        raise KeyError("typo")

    model = build()
    add_analysis_hook(broken)
    with shadow(model) as check:
        model(IDS)
    assert check.passed and capsys.readouterr().err.count("'broken' raised KeyError('typo')") == 1


def test_only_the_newest_results_are_kept():
    module = torch.nn.Identity()
    add_analysis_hook(lambda call: "seen")
    for step in range(KEPT_RESULTS + 5):
        analyze("m", module, step, (), {}, None)
    assert [result.step for result in analysis_results()] == list(range(5, KEPT_RESULTS + 5))
