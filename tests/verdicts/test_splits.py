"""Tokens that part ways are a doubt only between two greedy requests with no near tie."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from layerdiff_core.models.verdict import PASSES
from tests.support import tiny_models as tiny
from tests.verdicts.lab import against, judge, record, thinned

TEXT = tiny.ids(24)
PROMPT = TEXT[:, :16]


@pytest.fixture(scope="module")
def model():
    return tiny.llama(num_hidden_layers=1)


def generating(**settings):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False} | settings
    return lambda model: model.generate(PROMPT, **options)


def second_best(_, scores):
    return scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf)


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.1}, {"use_cache": False}])
def test_a_processor_that_changes_a_greedy_output_is_a_doubt(model, settings):
    baseline = record(model, generating(**settings))
    candidate = record(model, generating(logits_processor=[second_best], **settings))
    assert against(judge(baseline, candidate)) == ["greedy_output_changed"]
    assert against(judge(thinned(baseline, 0.6), candidate)) == ["greedy_output_changed"]


def test_one_copy_of_a_request_that_parts_is_a_doubt(model):
    def twice(model):
        generating()(model)
        generating(logits_processor=[second_best])(model)

    report = judge(record(model, generating()), record(model, twice))
    assert against(report) == ["greedy_output_changed"]


def test_a_tie_that_a_declared_penalty_makes_is_a_near_tie():
    model = tiny.llama(num_hidden_layers=1)
    with torch.no_grad():
        logits = model(PROMPT).logits[:, -1]
        seen, fresh = int(PROMPT[0, 0]), int(logits.argmax())
        assert fresh not in PROMPT
        model.lm_head.weight[seen] = model.lm_head.weight[fresh] * 1.5 * (1 - 2e-6)
        scores = RepetitionPenaltyLogitsProcessor(1.5)(PROMPT, model(PROMPT).logits[:, -1])
        assert scores[0].topk(2).indices.tolist() == [fresh, seen]
        baseline = record(model, generating(repetition_penalty=1.5))
        nudge = torch.ones(logits.shape[1]).index_fill(0, torch.tensor(seen), 1 + 4e-6)
    tiny.alter(model, "lm_head", lambda out: out * nudge)
    report = judge(baseline, record(model, generating(repetition_penalty=1.5)))
    assert (report.verdict, [s.near_tie for s in report.coverage.splits]) == (
        "within_noise",
        [True],
    )


def test_a_penalty_that_is_applied_twice_is_no_near_tie_however_close_the_scores():
    model = tiny.llama(num_hidden_layers=1).bfloat16()
    with torch.no_grad():
        best, seen = int(model(PROMPT).logits[0, -1].argmax()), int(PROMPT[0, 0])
        model.lm_head.weight[seen] = model.lm_head.weight[best] * 1.52
    baseline = record(model, generating(repetition_penalty=1.5))
    tiny.alter(model, "model.norm", lambda out: out * 1.004)
    processor = RepetitionPenaltyLogitsProcessor(1.5)
    again = [lambda ids, scores: processor(ids, scores)]
    candidate = record(model, generating(repetition_penalty=1.5, logits_processor=again))
    assert against(judge(baseline, candidate)) == ["greedy_output_changed"]


FED = {
    "whole": lambda model: model(TEXT),
    "step by step": lambda model: tiny.in_chunks(model, TEXT, [16] + [1] * 8),
    "after generating another": lambda model: (
        model.generate(tiny.ids(8, seed=4), max_new_tokens=2, do_sample=False),
        tiny.in_chunks(model, TEXT, [16] + [1] * 8),
    ),
    "sampled": generating(do_sample=True, top_k=0, temperature=50.0),
}


@pytest.mark.parametrize("other", FED)
def test_a_text_that_was_fed_or_sampled_has_no_greedy_output_to_change(model, other):
    torch.manual_seed(0)
    runs = record(model, FED[other]), record(model, generating())
    for report in (judge(*runs), judge(*runs[::-1])):
        assert report.verdict in PASSES, report.summary
        assert [(split.position, split.greedy) for split in report.coverage.splits] == [(16, False)]


def test_rejected_drafts_are_no_split(model):
    draft = tiny.llama(num_hidden_layers=2)
    candidate = record(model, generating(assistant_model=draft, min_new_tokens=None))
    report = judge(record(model, generating(min_new_tokens=None)), candidate)
    assert report.verdict in PASSES, report.summary
