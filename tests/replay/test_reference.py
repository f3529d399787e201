"""The streamed reference against the same model loaded whole."""

import json
from collections import Counter

import pytest
import torch

from layerdiff.tools.replay.baselines import workspace
from layerdiff.tools.replay.checkpoint import Checkpoint
from layerdiff.tools.replay.recording import ReplayError
from layerdiff_analysis.read.source import HeldRun

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 12},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "bloom": {},
    "falcon": {},
    "phi3": {},
    "cohere": {},
    "granite": {},
    "olmo2": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"head_dim": 16, "sliding_window": 8},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64, "head_dim": 16},
    "deepseek_v3": EXPERTS
    | LATENT
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 4, "v_head_dim": 16},
    "mamba": {"state_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
QUICK = ("llama", "mixtral", "gpt2")


def reads_of(monkeypatch):
    counts, read = Counter(), Checkpoint.read

    def counting(self, name, dtype, rows=slice(None)):
        counts[name, rows.start] += 1
        return read(self, name, dtype, rows)

    monkeypatch.setattr(Checkpoint, "read", counting)
    return counts


def assert_agree(report, tokens):
    assert report.verdict in ("identical", "within_noise"), report.summary
    assert report.coverage.tokens_compared == tokens
    assert max(layer.rel_l2 or 0 for layer in report.layers) < 1e-4
    assert not [each for each in report.differences if each.kind == "weight"]


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in FAMILIES]
)
def test_it_computes_what_the_loaded_model_does(lab, family, monkeypatch):
    model, folder = lab.save(family, **FAMILIES[family])
    sequences, reads = lab.sequences(30, 27, 12, 5), reads_of(monkeypatch)
    streamed = lab.streamed(lab.reference(folder), sequences)
    assert_agree(lab.compare(streamed, lab.loaded(model, sequences)), 74)
    tied = getattr(model.config, "tie_word_embeddings", False)
    assert sum(reads.values()) <= len(reads) + tied  # each weight is read once


def test_a_tight_limit_streams_matrices_and_blocks_of_the_vocabulary(lab, monkeypatch):
    wide = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 1024}
    model, folder = lab.save("llama", **wide)
    sequences, reads = lab.sequences(20, 19, 18, 17, 16, 15), reads_of(monkeypatch)
    reference = lab.reference(folder, max_memory=12 << 20)
    assert len(reference.rounds(sequences)) > 1
    streamed = lab.streamed(reference, sequences)
    assert sum(name == "lm_head.weight" for name, _ in reads) > 8
    assert_agree(lab.compare(streamed, lab.loaded(model, sequences)), 105)

    with torch.no_grad():
        model.lm_head.weight[4000:] *= 3
    report = lab.compare(streamed, lab.loaded(model, sequences[:2]))
    assert [each.key for each in report.differences if each.kind == "weight"] == ["lm_head.weight"]


def test_old_checkpoints_are_read_too(lab):
    model, folder = lab.save("llama")
    for shard in folder.glob("model*"):
        shard.unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    sequences = lab.sequences(9)
    streamed = lab.streamed(lab.reference(folder), sequences)
    assert_agree(lab.compare(streamed, lab.loaded(model, sequences)), 9)


def test_an_interrupted_replay_resumes_after_its_last_round(lab, monkeypatch, capsys):
    monkeypatch.setenv("LAYERDIFF_DIR", str(lab.folder / "store"))
    model, folder = lab.save("llama")
    sequences, reference = lab.sequences(*range(52, 62)), lab.reference(folder, max_memory=9 << 20)
    fed = []
    reference.model.register_forward_hook(lambda *_: fed.append(1))

    def interrupt(share):
        if share > 0.8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), workspace(reference, "r", "default") as baselines:
        baselines.reference_run(reference, sequences, interrupt)
    passes = sum(len(each.batches) for each in reference.rounds(sequences))
    assert 0 < len(fed) < passes
    with workspace(reference, "r", "default") as baselines:
        made = baselines.reference_run(reference, sequences, lambda _: None)
        streamed = HeldRun(path.read_bytes() for path in made.frames)
    assert len(fed) == passes
    assert "Resuming" in capsys.readouterr().err
    assert not list((lab.folder / "store/unfinished").iterdir())
    assert_agree(lab.compare(streamed, lab.loaded(model, sequences)), 565)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


OWN_CODE = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: f.rename(f.with_name("moved")), "does not exist"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: first_shard(f).unlink(), "lacks model-00001"),
        (lambda f: first_shard(f).write_bytes(first_shard(f).read_bytes()[:-9]), "Download it"),
        (lambda f: edit_config(f, **OWN_CODE), "needs its own code"),
        (lambda f: edit_config(f, num_hidden_layers=3), "no weights for model.layers.2"),
        (lambda f: edit_config(f, intermediate_size=96), "the config asks for"),
        (lambda f: edit_config(f, hidden_size=8192), "more than --max-memory 1"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "hqq"}), '"hqq"'),
    ],
)
def test_a_bad_checkpoint_is_refused_before_any_work(lab, damage, message):
    _, folder = lab.save("llama")
    damage(folder)
    with pytest.raises(ReplayError, match=message):
        lab.reference(folder, max_memory=1 << 20)
