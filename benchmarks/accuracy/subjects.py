"""The models, and the ways to feed each the same input."""

import inspect
import random
from dataclasses import dataclass, field
from functools import cache, lru_cache

import torch
import transformers

from benchmarks.accuracy.texts import image, passage, sound, text

_SHAPE = {
    "vocab_size": 2048,
    "hidden_size": 192,
    "intermediate_size": 384,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "max_position_embeddings": 4096,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 6,
    "head_dim": 16,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_SCAN = {"vocab_size": 2048, "hidden_size": 128, "num_hidden_layers": 4, "state_size": 16}
_HYBRID = {"mamba_n_heads": 12, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32}
_EXPERTS = {"moe_intermediate_size": 80, "norm_topk_prob": True}


@dataclass(frozen=True, eq=False)
class Subject:
    """A checkpoint, or a model type with the `config` of a small model with random weights."""

    checkpoint: str
    family: str  # "decoder", "encoder", "seq2seq", "vision" or "speech"
    config: dict = field(default_factory=dict)
    recurrent: bool = False  # it carries a state, which padding and chunks may disturb
    long: bool = False  # random weights that also get prompts of LONG tokens

    @property
    def has_long_inputs(self) -> bool:
        return self.long if self.config else self.family not in ("vision", "speech")

    @property
    def schedules(self) -> list[str]:
        if self.recurrent:
            return ["plain", "whole", "batched"]
        if self.family == "speech":
            return ["plain", "whole"]
        extra = {"decoder": ["whole", "chunked", "left_padded"], "seq2seq": ["whole"]}
        return ["plain", "batched", *extra.get(self.family, [])]


def _small(model_type: str, config: dict, **traits: bool) -> Subject:
    return Subject(model_type, "decoder", config, **traits)


SUBJECTS = {
    "llama": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", "decoder"),
    "distilgpt2": Subject("distilbert/distilgpt2", "decoder"),
    "bert": Subject("sentence-transformers/all-MiniLM-L12-v2", "encoder"),
    "t5": Subject("google-t5/t5-small", "seq2seq"),
    "dinov2": Subject("facebook/dinov2-small", "vision"),
    "gemma3": _small("gemma3_text", _SHAPE | {"sliding_window": 24}, long=True),
    "qwen3-moe": _small(
        "qwen3_moe", _SHAPE | _EXPERTS | {"num_experts": 64, "num_experts_per_tok": 8}, long=True
    ),
    "deepseek": _small(
        "deepseek_v3",
        _SHAPE
        | _LATENT_ATTENTION
        | _EXPERTS
        | {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 4}
        | {"first_k_dense_replace": 1},
    ),
    "mamba2": _small(
        "mamba2",
        _SCAN | {"num_heads": 8, "head_dim": 32, "n_groups": 2, "chunk_size": 32},
        recurrent=True,
    ),
    "distilbert": Subject("distilbert/distilbert-base-uncased", "encoder"),
    "roberta": Subject("FacebookAI/roberta-base", "encoder"),
    "flan": Subject("google/flan-t5-small", "seq2seq"),
    "gpt2": Subject("openai-community/gpt2", "decoder"),
    "e5": Subject("intfloat/e5-small-v2", "encoder"),
    "mpnet": Subject("sentence-transformers/all-mpnet-base-v2", "encoder"),
    "vit": Subject("google/vit-base-patch16-224", "vision"),
    "olmo2": _small("olmo2", _SHAPE, long=True),
    "mixtral": _small("mixtral", _SHAPE | {"num_local_experts": 8}, long=True),
    "glm4-moe": _small(
        "glm4_moe",
        _SHAPE | _EXPERTS | {"n_routed_experts": 40, "num_experts_per_tok": 4},
    ),
    "bamba": _small("bamba", _SHAPE | _HYBRID | {"attn_layer_indices": [2]}, recurrent=True),
    # No term of the model of noise was chosen with the rest in view.
    "resnet": Subject("microsoft/resnet-50", "vision"),
    "modernbert": Subject("answerdotai/ModernBERT-base", "encoder"),
    "whisper": Subject("openai/whisper-tiny", "speech"),
    "phi3": _small("phi3", _SHAPE),
    "cohere": _small("cohere", _SHAPE),
    "starcoder2": _small("starcoder2", _SHAPE),
    "olmoe": _small("olmoe", _SHAPE | {"num_experts": 16, "num_experts_per_tok": 4}),
}
# Relatives share their quirks, so they are held out of a fit together.
_RELATIVES = {
    "BERT": ["bert", "distilbert", "roberta", "e5", "mpnet"],
    "GPT-2": ["gpt2", "distilgpt2"],
    "T5": ["t5", "flan"],
    "ViT": ["vit", "dinov2"],
    "Mamba": ["mamba2", "bamba"],
    "MoE": ["qwen3-moe", "deepseek", "mixtral", "glm4-moe"],
}
FAMILY = {name: name for name in SUBJECTS} | {
    name: family for family, names in _RELATIVES.items() for name in names
}
DECODE_STEPS = 6
LONG = 2000
LONG_TEXT = (400, 500)  # tokens of real text, for pretrained models


@lru_cache(maxsize=3)
def load(subject: Subject, dtype: str) -> torch.nn.Module:
    loaders = {
        "decoder": transformers.AutoModelForCausalLM,
        "seq2seq": transformers.AutoModelForSeq2SeqLM,
    }
    torch.manual_seed(0)  # some checkpoints lack a layer, such as RoBERTa's pooler
    loader = loaders.get(subject.family, transformers.AutoModel)
    if not subject.config:
        return loader.from_pretrained(subject.checkpoint, dtype=getattr(torch, dtype)).eval()
    config = transformers.AutoConfig.for_model(subject.checkpoint, **subject.config)
    weights = loader.from_config(config, dtype=torch.float32).state_dict()
    model = loader.from_config(config, dtype=getattr(torch, dtype))
    model.load_state_dict(weights)
    return model.eval()


@cache
def _tokenizer(checkpoint: str) -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(checkpoint)


def inputs(subject: Subject, seed: int, long: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """The input, and an unrelated longer one to batch it with. Speech has its decoder's tokens."""
    if subject.family == "vision":
        return image(seed), image(seed + 10_000)
    if subject.family == "speech":
        features = transformers.WhisperFeatureExtractor()(sound(seed), sampling_rate=16_000)
        words = _tokenizer(subject.checkpoint)(text(seed)).input_ids[:16]
        return torch.as_tensor(features.input_features[0])[None], torch.tensor([words])
    length = LONG if long else random.Random(seed).randint(32, 72)
    if subject.config:
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(3, 2048, (1, 2 * length + 5), generator=generator)
        return ids[:, :length], ids[:, length:]
    length = random.Random(seed).randint(*LONG_TEXT) if long else length
    texts = [
        (passage if long else text)(each) for each in (seed, 10_000 + seed if long else -seed - 1)
    ]
    first, second = _tokenizer(subject.checkpoint)(texts, verbose=False).input_ids
    return torch.tensor([first[:length]]), torch.tensor([second[: length + 5]])


def feed(subject: Subject, model, given: torch.Tensor, other: torch.Tensor, schedule: str) -> None:
    if subject.family == "vision":
        images = torch.cat([other, given]) if schedule == "batched" else given
        more = {"interpolate_pos_encoding": True} if "vit" in subject.checkpoint else {}
        model(images.to(model.dtype), **more)
        return
    target, arguments = given[:, 3:15], {"input_ids": given}
    if subject.family == "speech":
        target, arguments = other, {"input_features": given.to(model.dtype)}
    if schedule in ("batched", "left_padded"):
        pad = (5, 0) if schedule == "left_padded" else (0, 5)
        mask = torch.cat(
            [torch.ones_like(other), torch.nn.functional.pad(torch.ones_like(given), pad)]
        )
        arguments = {
            "input_ids": torch.cat([other, torch.nn.functional.pad(given, pad)]),
            "attention_mask": mask,
        }
        if schedule == "left_padded":
            arguments["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        target = target.expand(2, -1)
    parameters = inspect.signature(model.forward).parameters
    key = next(
        (name for name in ("cache", "cache_params") if name in parameters), "past_key_values"
    )
    has_encoder = subject.family in ("seq2seq", "speech")
    if has_encoder and schedule == "plain":
        encoded, kept = model.get_encoder()(**arguments), None
        for token in target.split(1, dim=1):
            kept = model(encoder_outputs=encoded, decoder_input_ids=token, **{key: kept})[1]
    elif has_encoder:
        model(**arguments, decoder_input_ids=target)
    elif subject.family == "decoder" and schedule in ("plain", "chunked"):
        sizes = [given.shape[1] - DECODE_STEPS] + [1] * DECODE_STEPS
        sizes = sizes if schedule == "plain" else max(17, given.shape[1] // 8)
        kept, positions = None, torch.arange(given.shape[1])[None]
        for chunk, places in zip(given.split(sizes, 1), positions.split(sizes, 1), strict=True):
            # Without positions, Bamba numbers every chunk from 0, and its logits are 5% off.
            more = {"position_ids": places} if subject.checkpoint == "bamba" else {}
            kept = model(chunk, use_cache=True, **{key: kept}, **more)[key]
    else:
        model(**arguments)
