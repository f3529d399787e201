"""Replay's LoRA adapters against PEFT's own."""

import peft
import pytest
import torch
import transformers

from layerdiff.tools.replay.adapters import Adapters
from layerdiff.tools.replay.plan import Chunk, plan_replay, whole_sequences
from layerdiff.tools.replay.recording import ReplayError
from layerdiff_core.naming import chain_names, seed_name
from tests.engines.tiny import save_adapter

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.mark.parametrize("more", [{}, {"use_rslora": True, "alpha_pattern": {"1.mlp.up_proj": 3}}])
def test_an_adapter_gives_pefts_logits_and_only_to_its_own_passes(tiny_model, tmp_path, more):
    save_adapter(tmp_path, tiny_model, 1, "all-linear", **more)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    plain, adapters = model(IDS).logits, Adapters(model)
    adapters.load("sql", str(tmp_path))
    with adapters.using("sql"):
        ours = model(IDS).logits
    assert torch.equal(model(IDS).logits, plain)
    assert not torch.allclose(ours, plain, atol=0.1)
    theirs = peft.PeftModel.from_pretrained(model, tmp_path)(IDS).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_an_adapter_that_is_not_plain_lora_is_refused(tiny_model, tmp_path):
    save_adapter(tmp_path, tiny_model, 1, ["q_proj"], use_dora=True)
    adapters = Adapters(transformers.AutoModelForCausalLM.from_pretrained(tiny_model))
    with pytest.raises(ReplayError, match="lora_magnitude_vector is no LoRA matrix"):
        adapters.load("dora", str(tmp_path))
    with pytest.raises(ReplayError, match="no such folder"):
        adapters.load("gone", str(tmp_path / "gone"))


def test_equal_prompts_under_other_adapters_are_replayed_apart():
    def chunk(start, *conditions):
        names = chain_names(seed_name(*conditions), [5, 6, 7])
        ids, previous = (5, 6, 7), names[start - 1] if start else 0
        own = tuple(names[start:])
        return Chunk("", str(conditions), previous, start, own, ids[start:], 0, False, ids[:start])

    chunks = [chunk(0), chunk(0, "lora", "sql"), chunk(2, "lora", "chat"), chunk(0, "lora", "lost")]
    plan = plan_replay(chunks, adapters={"sql": "/sql", "chat": "/chat"})
    sequences = whole_sequences(plan.scripts, ())
    assert [(each.adapter_path, each.ids) for each in sequences] == [
        (path, (5, 6, 7)) for path in ("/sql", "/chat", "")
    ]
    assert sum(plan.skipped.values()) == 3
