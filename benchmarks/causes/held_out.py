"""Mistakes of other kinds, or in other families. No rule was written or changed for them.

Where a rule is written for one of these, move it to `mistakes.py`.
"""

import copy

import torch
import torch.nn.functional as F

from benchmarks.causes.mistakes import (
    ATTENTION,
    IDS,
    build,
    collecting,
    each,
    pair,
    plain,
    use_kernel,
    with_adapter,
)
from tests.support import tiny_models as tiny

MISTAKES = {}
mistake = collecting(MISTAKES)


def varied_norms(*models):
    for model in models:
        torch.manual_seed(2)
        for norm in each(model, r"norm$"):
            norm.weight.data += 0.2 * torch.randn_like(norm.weight)


@mistake(r"input_layernorm$", "offset_weights")
def gemma_norm_gets_its_one_twice(dtype):
    baseline, candidate = pair("Gemma", dtype)
    varied_norms(baseline, candidate)
    for norm in each(candidate, r"input_layernorm$"):
        norm.weight.data += 1
    return baseline, candidate


@mistake(r"embed_tokens$", "gain")
def gemma_embedding_is_not_scaled(dtype):
    baseline, candidate = pair("Gemma", dtype)
    table = candidate.model.embed_tokens
    table.forward = lambda ids: F.embedding(ids, table.weight)
    return baseline, candidate


@mistake(r"q_proj$", "missing_weight")
def qwen_bias_is_not_loaded(dtype):
    baseline = build("Qwen2", dtype)
    for linear in each(baseline, r"[qkv]_proj$"):
        linear.bias.data.normal_(0, 0.5)
    candidate = copy.deepcopy(baseline)
    for linear in each(candidate, r"[qkv]_proj$"):
        linear.bias = None
    return baseline, candidate


@mistake(r"layers\.0$", "attribute", "term_scale")
def granite_residual_multiplier_is_ignored(dtype):
    return build("Granite", dtype, residual_multiplier=0.22), build("Granite", dtype)


@mistake("^$", "config", "gain")
def granite_logits_are_not_scaled(dtype):
    return build("Granite", dtype, logits_scaling=8.0), build("Granite", dtype)


@mistake(ATTENTION, "config", "clamp")
def olmo_clip_is_dropped(dtype):
    return build("Olmo", dtype, clip_qkv=1.0), build("Olmo", dtype)


@mistake(r"mlp\.gate$", "attribute", "config")
def expert_weights_are_not_renormalized(dtype):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    return [build("Qwen3Moe", dtype, **sizes, norm_topk_prob=on) for on in (True, False)]


@mistake(r"mlp\.experts$", "reordered_weights")
def experts_gate_and_up_are_swapped(dtype):
    baseline, candidate = pair("Mixtral", dtype, num_local_experts=4)
    for experts in each(candidate, r"mlp\.experts$"):
        experts.gate_up_proj.data = experts.gate_up_proj.data.roll(128, 1)
    return baseline, candidate


@mistake(r"mlp\.experts$", "attribute", "clamp")
def swiglu_limit_is_dropped(dtype):
    baseline, candidate = pair("GptOss", dtype, num_local_experts=4, num_experts_per_tok=2)
    for model, limit in ((baseline, 1.0), (candidate, 1e9)):
        for experts in each(model, r"mlp\.experts$"):
            experts.limit = limit
    return baseline, candidate


@mistake("rotary_emb", "rope_config", "scaled_weights")
def linear_rope_scaling_is_dropped(dtype):
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    return build("Mistral", dtype, rope_parameters=rope), build("Mistral", dtype)


@mistake("rotary_emb", "attribute", "gain")
def yarn_attention_factor_is_dropped(dtype):
    rope = {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
    }
    baseline, candidate = pair("Qwen2", dtype, rope_parameters=rope, max_position_embeddings=512)
    candidate.model.rotary_emb.attention_scaling = 1.0
    return baseline, candidate


@mistake(ATTENTION, "window")
def window_is_one_token_short(dtype):
    return [build("Mistral", dtype, sliding_window=size) for size in (9, 8)]


@mistake(ATTENTION, "attention_scale")
def phi_query_is_scaled_twice(dtype):
    baseline, candidate = pair("Phi", dtype, partial_rotary_factor=0.5)
    use_kernel(candidate, plain, lambda scaling: scaling**2)
    return baseline, candidate


@mistake(ATTENTION, "attention_sink")
def softmax_gains_a_zero_score(dtype):
    baseline, candidate = pair("Qwen3", dtype)
    use_kernel(candidate, lambda s, v: F.pad(s, (0, 1)).softmax(-1)[..., :-1] @ v)
    return baseline, candidate


@mistake(ATTENTION, "causal_mask")
def causal_mask_hides_the_diagonal(dtype):
    def attend(scores, values):
        own = torch.eye(scores.shape[-1], dtype=torch.bool)
        own[0, 0] = False
        return plain(scores.masked_fill(own, -torch.inf), values)

    baseline, candidate = pair("Llama", dtype)
    use_kernel(candidate, attend)
    return baseline, candidate


@mistake(ATTENTION, "narrower_dtype")
def value_cache_is_float8(dtype):
    baseline, candidate = pair("Qwen2", dtype)
    use_kernel(candidate, lambda s, v: plain(s, v.to(torch.float8_e5m2).float()))
    return baseline, candidate


@mistake(r"LayerNorm$", "norm_kind")
def bert_norm_keeps_its_mean(dtype):
    baseline = tiny.bert().to(dtype)
    candidate = copy.deepcopy(baseline)
    for norm in each(candidate, r"LayerNorm$"):
        norm.forward = lambda x, n=norm: F.rms_norm(x, x.shape[-1:], n.weight, n.eps) + n.bias
    return baseline, candidate


@mistake(r"down_proj$")
def last_tile_of_the_product_is_skipped(dtype):
    baseline, candidate = pair("Olmo2", dtype)
    for linear in each(candidate, r"down_proj$"):
        linear.forward = lambda x, w=linear.weight: F.linear(x[..., :-16], w[:, :-16])
    return baseline, candidate


@mistake(r"o_proj$", "extra_term")
def each_rank_adds_the_bias(dtype):
    baseline = build("Llama", dtype, attention_bias=True)
    for linear in each(baseline, r"o_proj$"):
        linear.bias.data.normal_(0, 0.3)
    candidate = copy.deepcopy(baseline)
    for linear in each(candidate, r"o_proj$"):
        linear.register_forward_hook(lambda module, _, out: out + module.bias)
    return baseline, candidate


@mistake(r"q_proj$", "adapter_scale", "missing_term")
def adapter_is_switched_off(dtype):
    baseline, candidate = map(with_adapter, pair("Qwen2", dtype))
    candidate.base_model.disable_adapter_layers()
    return baseline, candidate, lambda model: model(input_ids=IDS)
