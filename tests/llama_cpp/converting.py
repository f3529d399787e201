"""Converts a Hugging Face checkpoint to GGUF, if asked with one of the mistakes that ports make."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engines.tiny import DECODER, SIZES, save_tiny

ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
}
LLAMA3_ROTARY = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 32}
LLAMA3_ROTARY |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MORE_FAMILIES = {
    "llama3": ("LlamaForCausalLM", {"rope_parameters": LLAMA3_ROTARY}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {"num_experts": 40, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma2": ("Gemma2ForCausalLM", {"query_pre_attn_scalar": 64, "sliding_window": 16}),
}
SWAPPED = ("blk.1.ffn_gate.weight", "blk.1.ffn_up.weight")


def tiny_checkpoint(folder, family):
    """It never predicts a lone byte, since llama-server refuses an answer that is not UTF-8."""
    save_tiny(folder, "llama" if family in MORE_FAMILIES else family)
    if family in MORE_FAMILIES:
        name, settings = MORE_FAMILIES[family]
        cls = getattr(transformers, name)
        model = cls(cls.config_class(**SIZES, **DECODER, **settings))
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector.data += 0.1 * torch.randn_like(vector)
        model.save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    if "lm_head.weight" in tensors:
        tensors["lm_head.weight"][:257] *= 1 / 16
    elif family != "bert":
        tensors["model.embed_tokens.weight"][:257] *= 1 / 16
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return folder


def convert(folder, path, dtype="float32", mistake=None):
    config = json.loads(Path(folder, "config.json").read_text())
    name = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, name)
    _add_settings(writer, config, mistake)
    _add_tokenizer(writer, json.loads(Path(folder, "tokenizer.json").read_text()), config)
    if (template := Path(folder, "chat_template.jinja")).exists():
        writer.add_chat_template("Say: " * 9 * (mistake == "template") + template.read_text())
    tensors = _tensors(folder, config, name, reorders=name == "llama" and mistake != "order")
    if (config.get("rope_parameters") or {}).get("rope_type") == "llama3":
        scaled = transformers.AutoModel.from_pretrained(folder).rotary_emb.inv_freq.numpy()
        plain = config["rope_parameters"]["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).astype("f4")
    if mistake == "swap":
        tensors.update(zip(SWAPPED, [tensors[each] for each in reversed(SWAPPED)], strict=True))
    for key, values in tensors.items():
        stays = values.ndim == 1 or key.startswith(("pos", "token_types")) or "gate_inp" in key
        writer.add_tensor(key, values if stays else values.astype(dtype))
    _write(writer)
    return path


def quantize(programs, source, kind):
    path = source.with_name(f"{source.stem}-{kind}.gguf")
    command = [programs / "llama-quantize", source, path, kind, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return path


def spoil_scales(source, tensor, factor):
    """A copy of a Q8_0 file. Each block of 34 bytes starts with its float16 scale."""
    path = source.with_name(f"{source.stem}-spoiled.gguf")
    path.write_bytes(source.read_bytes())
    data = next(t.data for t in gguf.GGUFReader(path, "r+").tensors if t.name == tensor)
    data.reshape(-1, 34).view(np.float16)[:, 0] *= factor
    data.flush()
    return path


def write_adapter(path, tensor, shape):
    """A LoRA adapter of rank 4 for one matrix. It returns what the adapter adds to that."""
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    a, b = (random.normal(0, 0.1, size).astype("f4") for size in ((4, shape[1]), (shape[0], 4)))
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    writer.add_tensor(f"{tensor}.lora_a", a)
    writer.add_tensor(f"{tensor}.lora_b", b)
    _write(writer)
    return b @ a


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer, config, mistake):
    heads, width = config["num_attention_heads"], config["hidden_size"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    if config["model_type"] == "bert":
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType.MEAN)
        writer.add_token_type_count(config["type_vocab_size"])
        return
    size = config.get("head_dim") or width // heads
    base = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(base * (10 if mistake == "base" else 1))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"] * (10 if mistake == "epsilon" else 1))
    if experts := config.get("num_local_experts") or config.get("num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if config["model_type"] == "gemma2":
        writer.add_sliding_window(config["sliding_window"])
        writer.add_attn_logit_softcapping(config["attn_logit_softcapping"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    if size := config.get("moe_intermediate_size"):
        writer.add_expert_feed_forward_length(size)


def _add_tokenizer(writer, tokenizer, config):
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    words, special = sorted(vocabulary, key=vocabulary.get), {each["content"] for each in added}
    merges = [
        m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"].get("merges", ())
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_types([3 if word in special else 1 for word in words])
    writer.add_token_merges(merges or ["ā ā"])  # llama.cpp needs one
    writer.add_bos_token_id(config.get("bos_token_id") or 0)
    writer.add_eos_token_id(config.get("eos_token_id") or 0)
    writer.add_add_bos_token(False)


def _tensors(folder, config, architecture, reorders):
    code = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, tensors, experts = gguf.get_tensor_name_map(code, config["num_hidden_layers"]), {}, {}
    for key, tensor in load_file(Path(folder, "model.safetensors")).items():
        values, words = tensor.float().numpy(), key.split(".")
        if "pooler" in key or key.endswith("position_ids"):
            continue
        if "experts" in words:
            number = int(words.pop(words.index("experts") + 1))
            experts.setdefault(".".join(words), {})[number] = values
            continue
        if reorders and words[-2] in ("q_proj", "k_proj"):
            heads = config["num_attention_heads" if "q_proj" in key else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2)
        is_shifted = architecture == "gemma2" and key.endswith("norm.weight")
        tensors[key] = values.reshape(tensor.shape) + is_shifted
    tensors |= {key: np.stack([own[n] for n in sorted(own)]) for key, own in experts.items()}
    return {table.get_name(key, (".weight", ".bias")): values for key, values in tensors.items()}
