"""A pass needs evidence, and nothing in the runs may speak against it."""

import ast
import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from layerdiff_core.events import Unseen
from layerdiff_core.models.verdict import PASSES, Reason, decide
from tests.support import tiny_models as tiny
from tests.verdicts.lab import against, judge, record, thinned

IDS = torch.cat([tiny.ids(48, seed) for seed in range(2)])
LAST_MLP = "model.layers.1.mlp"


def llama():
    return tiny.llama(num_hidden_layers=2)


def forward(model):
    model(IDS)


@pytest.fixture(scope="module")
def baseline():
    return record(llama(), forward)


@pytest.mark.parametrize(
    ("kinds", "verdict"),
    [
        ("", "inconclusive"),
        ("no_data", "inconclusive"),
        ("no_data equal", "identical"),
        ("equal agrees", "within_noise"),
        ("agrees doubt", "inconclusive"),
        ("equal doubt fault", "regression"),
    ],
)
def test_the_decision(kinds, verdict):
    assert decide(Reason(kind=kind, code="any") for kind in kinds.split()) == verdict


def test_no_other_code_assigns_a_verdict():
    root, assigned = Path(__file__).parents[2], []
    for package in ("agent", "analysis", "cli", "client", "core", "server"):
        for path in (root / package).rglob("*.py"):
            if "verdict" in (source := path.read_text()):
                nodes = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Attribute))
                assigned += [
                    path for n in nodes if n.attr == "verdict" and type(n.ctx) is ast.Store
                ]
    assert assigned == []


def test_a_pass_that_raised_is_a_fault_even_if_it_kept_no_row(baseline):
    def work(error):
        def fail(*_):
            raise error

        def run(model):
            forward(model)
            model.get_submodule(LAST_MLP).register_forward_pre_hook(fail)
            with suppress(error):
                model(tiny.ids(8, seed=7))

        return run

    raised = record(llama(), work(RuntimeError))
    assert judge(baseline, raised).verdict == "regression"
    assert judge(raised, baseline).verdict == "inconclusive"
    assert judge(baseline, record(llama(), work(RuntimeError), steps="0")).verdict == "regression"
    assert judge(baseline, record(llama(), work(KeyboardInterrupt))).verdict == "inconclusive"


@pytest.mark.parametrize("blocks", [True, False])
def test_work_that_the_agent_gave_up_on_blocks_a_pass(baseline, blocks):
    first, *rest = record(llama(), forward)
    event = Unseen(reason="The engine is not laid out as expected.", blocks=blocks)
    frames = [replace(first, events=[*first.events, event]), *rest]
    for report in (judge(baseline, frames), judge(frames, baseline)):
        assert against(report) == ["unseen"] * blocks


def test_the_output_or_the_deepest_tensor_of_both_runs_must_be_compared():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(512, 64), *(nn.Linear(64, 64) for _ in range(4)))
    whole, short, also_short = (
        record(model, forward, include=rule) for rule in (None, "0,1,2,3", "0,1,2,3")
    )
    assert judge(short, also_short).verdict == "identical"
    assert against(judge(whole, short)) == against(judge(short, whole)) == ["output_not_compared"]


def test_log_probabilities_show_a_fault_in_layers_that_neither_run_recorded():
    model = llama()
    before = record(model, forward, include="layers:0")
    tiny.alter(model, LAST_MLP, lambda out: out * 1.5)
    assert against(judge(before, record(model, forward, include="layers:0"))) == ["logprobs_moved"]


@pytest.mark.parametrize("shared", [1, 3, 8])
def test_an_audit_needs_more_than_a_shared_header(shared):
    prompts = torch.cat([IDS[:1, :shared].expand(2, -1), IDS[:, 20:32]], 1)
    frames = record(llama(), lambda model: [model(prompt[None]) for prompt in prompts])
    report = judge(frames, frames, audit="copies")
    assert (report.verdict in PASSES, against(report)) == (shared == 8, [])


def test_a_shared_warm_up_is_no_evidence():
    runs = [record(llama(), lambda m, n=n: (m(IDS[:1, :2]), m(tiny.ids(9, n)))) for n in (5, 6)]
    assert judge(*runs).verdict == "inconclusive"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_thinned_token_is_judged_by_its_log_probability(baseline, dtype):
    golden, model = thinned(baseline, 0.2), tiny.cast(llama(), dtype)
    assert judge(golden, record(model, forward)).verdict in PASSES
    has_rows = (golden[0].passes[0].axes >= 0).any(axis=0).reshape(IDS.shape)
    gain = torch.ones(*IDS.shape, 1, dtype=dtype)
    gain[0, [n for n in range(40) if not has_rows[0, n]][-3:]] = 30
    tiny.alter(model, LAST_MLP, lambda out: out * gain)
    assert against(judge(golden, record(model, forward))) == ["logprobs_moved"]


def test_a_thinned_file_keeps_a_row_of_the_output():
    def last_only(model):
        model(IDS, logits_to_keep=1)

    golden = thinned(record(llama(), last_only), 0.2)
    assert judge(golden, record(llama(), last_only)).verdict == "identical"


def test_a_gate_on_all_tokens_does_not_pass_on_some(baseline):
    def status(model, **gate):
        (result,) = judge(golden, record(model, forward), gates=gate).gates
        return result.status

    golden, half = thinned(baseline, 0.2), tiny.cast(llama(), torch.bfloat16)
    assert status(half, max_kl=0.1) == status(half, min_top1=0.5) == "undecided"
    assert status(half, max_kl=1e-12) == "failed"
    assert status(half, max_logprob_diff=0.1) == status(llama(), min_top1=1) == "passed"


def test_nan_in_the_baseline_blames_nobody_and_nan_in_both_is_no_pass(baseline):
    model = llama()
    tiny.alter(model, "model.layers.0.mlp.up_proj", lambda out: out * torch.nan)
    broken = record(model, forward)
    assert against(judge(broken, baseline)) == ["baseline_nonfinite"]
    assert against(judge(broken, record(model, forward))) == ["nonfinite"]


def test_a_request_that_was_answered_from_another_images_cache_is_a_doubt():
    model, inputs = tiny.llava()
    prefix, image = inputs["input_ids"], inputs["pixel_values"]
    requests = [(image, tiny.ids(6, 1)), (image.flip(1, 2).roll(5, 3), tiny.ids(6, 2))]

    def serve(key_of):
        def work(model):
            caches = {}
            for number, (pixels, question) in enumerate(requests):
                if (key := key_of(number)) not in caches:
                    caches[key] = model(prefix, pixel_values=pixels, use_cache=True).cache
                model(question, cache=copy.deepcopy(caches[key]), use_cache=True)

        return record(model, work)

    right = serve(lambda number: number)
    assert judge(right, serve(lambda number: number)).verdict == "identical"
    assert against(judge(right, serve(lambda _: 0))) == ["request_unmatched"]
