"""However a decoder is fed, a token gets the same name, and only that token gets it."""

import copy
import io

import pytest
import torch
import transformers as hf

from layerdiff import dumper
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TokenFlag
from tests.support.matching import ids, shared_tokens

TEXT = ids(12)
OTHER = ids(12, seed=1)
LAST = "model.layers.1.mlp.down_proj"


def feed(model, text, sizes, cache=None):
    for chunk in text.split(sizes, dim=1):
        cache = model(chunk, use_cache=True, cache=cache).cache
    return cache


def padded(side):
    pad = torch.zeros(1, 3, dtype=torch.long)
    batch = torch.cat(
        [torch.cat([pad, TEXT] if side == "left" else [TEXT, pad], 1), ids(15, seed=2)]
    )
    mask = (batch != 0).long()
    return {"input_ids": batch, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}


def cropped(model):
    cache = feed(model, torch.cat([TEXT[:, :5], OTHER[:, :4]], 1), 9)
    cache.crop(-4)
    feed(model, TEXT[:, 5:], 1, cache)


def copied_prefix(model):
    prefix = feed(model, TEXT[:, :5], 5)
    feed(model, OTHER, 6, copy.deepcopy(prefix))
    feed(model, TEXT[:, 5:], 7, copy.deepcopy(prefix))


def interleaved(model):
    first = second = None
    for start in range(0, 12, 3):
        first = feed(model, TEXT[:, start : start + 3], 3, first)
        second = feed(model, OTHER[:, start : start + 3], 1, second)


def static_cache_used_twice(model):
    cache = hf.StaticCache(config=model.config, max_cache_len=16)
    feed(model, OTHER, 6, cache)
    cache.reset()
    feed(model, TEXT, [9, 1, 1, 1], cache)


def selected_rows(model):
    cache = feed(model, torch.cat([OTHER[:, :6], TEXT[:, :6]]), 6)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([2]))
    feed(model, TEXT[:, 6:], 2, cache)


def packed(model):
    positions = torch.cat([torch.arange(7), torch.arange(12)])[None]
    model(torch.cat([OTHER[:, :7], TEXT], 1), position_ids=positions, use_cache=False)


def direct_forward(model):
    cache = model.forward(TEXT[:, :8], use_cache=True).cache
    model.forward(TEXT[:, 8:], cache=cache)


SCHEDULES = {
    "decode": lambda model: feed(model, TEXT, [8, 1, 1, 1, 1]),
    "as many tokens as heads": lambda model: feed(model, TEXT, 4),
    "uncached": lambda model: [model(TEXT[:, :n], use_cache=False) for n in (10, 11, 12)],
    "left padding": lambda model: model(**padded("left")),
    "right padding": lambda model: model(**padded("right")),
    "broadcast positions": lambda model: model(torch.cat([OTHER, TEXT])),
    "cropped": cropped,
    "copied prefix": copied_prefix,
    "interleaved": interleaved,
    "static cache": static_cache_used_twice,
    "selected rows": selected_rows,
    "packed": packed,
    "embeddings": lambda model: model(inputs_embeds=model.model.embed_tokens(TEXT)),
    "direct forward": direct_forward,
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_gives_every_module_the_same_tokens(record, qwen3, schedule):
    baseline = record(lambda: qwen3(TEXT), qwen3)
    candidate = record(lambda: SCHEDULES[schedule](qwen3), qwen3)
    counts = shared_tokens(baseline, candidate)
    assert {"lm_head", "model.rotary_emb", "model.layers.0.self_attn.k_norm"} < counts.keys()
    assert {module: count for module, count in counts.items() if count != 12} == {}


def test_names_follow_the_formula_that_engines_share(record, llama):
    prefill, decode = record(lambda: feed(llama, TEXT, [11, 1]), llama).passes
    names = chain_names(seed_name(), TEXT[0].tolist())
    assert prefill.tokens["name"].tolist() == names[:11]
    assert prefill.tokens["previous"].tolist() == [0, *names[:10]]
    assert decode.tokens.tolist() == [(names[11], names[10], TEXT[0, 11], 11, 0, TokenFlag.DECODE)]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}],
    ids=["greedy", "beams", "static", "speculative"],
)
def test_generate_matches_one_pass_over_its_result(record, llama, options):
    fed = padded("left")
    rows = slice(0, 1) if "prompt_lookup_num_tokens" in options else slice(None)
    made = []

    def generate():
        prompt, mask = fed["input_ids"][rows], fed["attention_mask"][rows]
        made.append(llama.generate(prompt, attention_mask=mask, max_new_tokens=6, **options))

    candidate = record(generate, llama)
    baseline = record(lambda: llama(made[0][:1, 3:]), llama)
    counts = shared_tokens(baseline, candidate)
    assert counts[LAST] >= 12 + 5
    assert counts["lm_head"] >= 6  # the prompt has logits for its last token only


def test_equal_prompts_in_a_batch_each_keep_their_logits(record, llama):
    (item,) = record(lambda: llama(torch.cat([TEXT, TEXT]), logits_to_keep=1), llama).passes
    (spec,) = [tensor for tensor in item.layout.tensors if tensor.logits]
    assert item.axes[spec.axis].tolist() == [-1] * 11 + [0] + [-1] * 11 + [1]


def test_kept_logits_are_mapped_when_nothing_else_is_recorded(record, llama):
    baseline = record(lambda: llama(TEXT), llama)
    candidate = record(lambda: llama(TEXT, logits_to_keep=2), llama, INCLUDE="lm_head")
    assert shared_tokens(baseline, candidate) == {"lm_head": 2}


def test_a_separate_logits_call_joins_the_pass_before_it(record, llama):
    baseline = record(lambda: llama(TEXT), llama)
    candidate = record(lambda: llama.lm_head(llama.model(TEXT)[0][0, [7, 3]]), llama)
    assert [item.step for item in candidate.passes] == [0, 0]
    assert shared_tokens(baseline, candidate)["lm_head"] == 2


def test_tokens_are_followed_through_passes_that_are_not_recorded(record, llama):
    def muted_at_first():
        dumper.override_enable(False)
        cache = feed(llama, TEXT[:, :10], 5)
        dumper.override_enable(None)
        feed(llama, TEXT[:, 10:], 1, cache)

    baseline = record(lambda: llama(TEXT), llama)
    by_steps = record(lambda: feed(llama, TEXT, [5, 5, 1, 1]), llama, STEPS="2-")
    for candidate in (by_steps, record(muted_at_first, llama)):
        assert [item.step for item in candidate.passes] == [2, 3]
        assert shared_tokens(baseline, candidate)[LAST] == 2


def test_a_cache_of_unknown_content_matches_nothing(record, llama):
    cache = feed(llama, OTHER, 12)
    baseline = record(lambda: llama(TEXT), llama)
    candidate = record(lambda: feed(llama, TEXT, 6, cache), llama)
    assert candidate.passes[0].tokens["position"][0] == 12
    assert shared_tokens(baseline, candidate)[LAST] == 0


def test_a_saved_cache_holds_nothing_of_the_agent(record, llama):
    saved = io.BytesIO()
    record(lambda: torch.save(feed(llama, TEXT, 12), saved), llama)
    assert b"layerdiff." not in saved.getvalue()


def test_unknown_embeddings_are_anonymous_and_condition_the_tokens_after_them(record, llama):
    def run(seed):
        embeds = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(seed))
        return record(lambda: feed(llama, TEXT, 12, llama(inputs_embeds=embeds).cache), llama)

    first, second = run(0).passes
    assert (first.tokens["flags"] & TokenFlag.ANONYMOUS).all()
    assert (second.conditions == first.conditions).all()
    assert (run(1).passes[1].conditions != second.conditions).all()
