"""Mistakes of the kinds that public bug reports describe. The rules were written for them."""

import copy
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from transformers.masking_utils import AttentionMaskInterface, eager_mask

from layerdiff import isolate
from tests.support import tiny_models as tiny

IDS = torch.cat([tiny.ids(32), tiny.ids(32, seed=1)])
SIZES = {
    "vocab_size": 300, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.08,
}  # fmt: skip


class Mistake(NamedTuple):
    make: Callable  # (dtype) to the baseline, the candidate and, if it is unusual, the work
    culprit: str  # matches the faulty modules
    true: tuple[str, ...]  # the patterns that would be true of it


def collecting(found):
    def mistake(culprit, *true):
        def add(make):
            found[make.__name__] = Mistake(make, culprit, true)
            return make

        return add

    return mistake


def causes_of(mistake, dtype):
    """The causes that are named for the first faulty module. None if it is no culprit."""
    baseline, candidate, *work = mistake.make(dtype)
    report = isolate(baseline, candidate, torch.no_grad()(*work or [lambda model: model(IDS)]))
    return next((c.causes for c in report.culprits if re.search(mistake.culprit, c.module)), None)


def build(family, dtype, **changes):
    torch.manual_seed(0)
    config = getattr(hf, f"{family}Config")(**SIZES | changes)
    return hf.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation="eager"
    ).eval()


def pair(family, dtype, **changes):
    baseline = build(family, dtype, **changes)
    return baseline, copy.deepcopy(baseline)


def each(model, pattern):
    return [module for path, module in model.named_modules() if re.search(pattern, path)]


def use_kernel(model, attend, scale=lambda scaling: scaling):
    """`attend(scores, values)` takes the place of the softmax and the product with the values."""

    def forward(module, query, key, value, mask, scaling, **_):
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        scores = query.float() @ key.float().mT * scale(scaling)
        scores = scores.masked_fill(mask[..., : key.shape[2]] < -1, -math.inf)
        return attend(scores, value.float()).to(query.dtype).transpose(1, 2).contiguous(), None

    hf.AttentionInterface.register("own", forward)
    AttentionMaskInterface.register("own", eager_mask)
    model.config._attn_implementation = "own"


def plain(scores, values):
    return scores.softmax(-1) @ values


def with_adapter(model, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], **options))
    for linear in each(model, r"lora_B\.default$"):
        linear.weight.data.normal_(0, 0.05)
    return model.eval()


def deepseek(dtype):
    sizes = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 48}
    ranks = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
    groups = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    return pair("DeepseekV3", dtype, **sizes, **ranks, **groups, v_head_dim=32, head_dim=16)


class Int4(torch.nn.Module):
    def __init__(self, weight, shift):
        super().__init__()
        groups = weight.data.float().unflatten(1, (-1, 64))
        low, high = groups.amin(-1, True), groups.amax(-1, True)
        self.register_buffer("scales", (high - low) / 15)
        self.register_buffer("zeros", (-low / self.scales).round().to(torch.uint8))
        self.register_buffer(
            "codes", (groups / self.scales + self.zeros).round().clamp(0, 15).byte()
        )
        self.forward = lambda x: F.linear(
            x, ((self.codes.float() - self.zeros - shift) * self.scales).flatten(1).to(x.dtype)
        )


MISTAKES = {}
mistake = collecting(MISTAKES)
ATTENTION = r"self_attn$"


@mistake(r"q_proj$", "adapter_scale")
def rank_stabilized_scale_is_ignored(dtype):
    baseline, candidate = pair("Llama", dtype)
    return with_adapter(baseline, use_rslora=True), with_adapter(candidate)


@mistake(r"q_proj$", "adapter_scale")
def adapter_is_merged_with_twice_its_scale(dtype):
    baseline, candidate = pair("Llama", dtype)
    return with_adapter(baseline), with_adapter(candidate, lora_alpha=16).merge_and_unload()


@mistake(r"q_proj$", "adapter_weights")
def adapter_is_not_merged(dtype):
    baseline, candidate = pair("Llama", dtype)
    return with_adapter(baseline).merge_and_unload(), candidate


@mistake(r"up_proj$", "zero_point")
def kernel_adds_one_to_zero_points(dtype):
    models = pair("Llama", dtype)
    for shift, model in enumerate(models):
        for mlp in each(model, r"mlp$"):
            mlp.up_proj = Int4(mlp.up_proj.weight, shift)
    return models


@mistake(r"1\.mlp\.up_proj$", "zero_point")
def torchao_zero_points_are_off_by_one(dtype):
    from tests.libraries.quantized import torchao

    baseline = build("Llama", dtype)
    candidate = torchao(baseline, "IntxWeightOnly", torch.int4, 32)
    candidate.model.layers[1].mlp.up_proj.weight.zero_point.add_(1)
    return baseline, candidate


@mistake("lm_head", "untied_head")
def head_is_untied(dtype):
    baseline, candidate = pair("Llama", dtype, tie_word_embeddings=True)
    candidate.lm_head.weight = torch.nn.Parameter(torch.randn_like(baseline.lm_head.weight) / 50)
    return baseline, candidate


@mistake("lm_head", "tied_head")
def head_is_tied(dtype):
    baseline, candidate = pair("Llama", dtype)
    candidate.lm_head.weight = candidate.model.embed_tokens.weight
    return baseline, candidate


@mistake(ATTENTION, "attention_sink")
def sinks_are_dropped(dtype):
    baseline, candidate = pair(
        "GptOss", dtype, num_local_experts=4, num_experts_per_tok=2, sliding_window=12
    )
    for model in (baseline, candidate):
        for attention in each(model, ATTENTION):
            attention.sinks.data.copy_(torch.tensor([0.5, 2.0, 1.0, 3.0]))
    use_kernel(candidate, plain)
    return baseline, candidate


@mistake(ATTENTION, "softcap")
def softcap_on_scores_is_dropped(dtype):
    baseline = build("Gemma2", dtype, query_pre_attn_scalar=32)
    for linear in each(baseline, r"[qk]_proj$"):
        linear.weight.data *= 3.5
    use_kernel(candidate := copy.deepcopy(baseline), plain)
    return baseline, candidate


@mistake("^$", "softcap")
def softcap_on_logits_is_dropped(dtype):
    baseline, candidate = pair("Gemma2", dtype, final_logit_softcapping=3.0)
    candidate.config.final_logit_softcapping = None
    return baseline, candidate


@mistake(ATTENTION, "attention_scale")
def softmax_scale_is_the_default(dtype):
    baseline, candidate = pair(
        "Gemma2", dtype, query_pre_attn_scalar=64, attn_logit_softcapping=None
    )
    use_kernel(candidate, plain, lambda _: 32**-0.5)
    return baseline, candidate


@mistake(ATTENTION, "window")
def sliding_window_is_ignored(dtype):
    return build("Mistral", dtype, sliding_window=10), build("Mistral", dtype, sliding_window=None)


@mistake(ATTENTION, "requests_leak")
def packed_requests_see_each_other(dtype):
    baseline, candidate = pair("Llama", dtype)
    given = {"position_ids": torch.arange(32).repeat(2)[None], "use_cache": False}
    masks = {baseline: None, candidate: torch.ones(1, 64, dtype=torch.long)}
    return baseline, candidate, lambda m: m(IDS.view(1, -1), attention_mask=masks[m], **given)


@mistake(ATTENTION)
def chunks_are_merged_in_base_two(dtype):
    def attend(scores, values):
        parts = slice(16), slice(16, None)
        outs = torch.stack([plain(scores[..., p], values[:, :, p]).nan_to_num() for p in parts])
        totals = torch.stack([scores[..., p].logsumexp(-1, True) for p in parts])
        return ((totals / math.log(2)).softmax(0) * outs).sum(0)

    baseline, candidate = pair("Llama", dtype)
    use_kernel(candidate, attend)
    return baseline, candidate


@mistake(r"q_norm$", "norm_axis")
def one_norm_is_taken_across_heads(dtype):
    baseline, candidate = pair("Qwen3", dtype)
    for norm in each(candidate, r"[qk]_norm$"):
        norm.forward = lambda x, n=norm: n.weight * F.rms_norm(x, x.shape[-2:], eps=1e-6)
    return baseline, candidate


@mistake(r"mlp\.gate$", "narrower_weights")
def router_bias_is_loaded_as_bfloat16(dtype):
    baseline, candidate = deepseek(dtype)
    bias = 40 + torch.rand(16) / 4
    for model, held in ((baseline, bias), (candidate, bias.bfloat16())):
        model.model.layers[1].mlp.gate.e_score_correction_bias = held
    return baseline, candidate


@mistake(r"mlp\.gate$", "shifted_ids")
def expert_ids_are_shifted(dtype):
    baseline, candidate = deepseek(dtype)
    gate = candidate.model.layers[1].mlp.gate
    gate.register_forward_hook(lambda _, __, out: (*out[:2], (out[2] + 1) % 16))
    return baseline, candidate


@mistake(r"1\.mlp$", "missing_term")
def shared_expert_is_lost(dtype):
    baseline, candidate = deepseek(dtype)
    block = candidate.model.layers[1].mlp

    def routed_only(x):
        _, weights, ids = block.gate(x)
        return block.experts(x.flatten(0, 1), ids, weights).view_as(x)

    block.forward = routed_only
    return baseline, candidate


@mistake("rotary_emb", "zeroed_weights")
def rope_table_is_lost_in_sleep(dtype):
    baseline, candidate = pair("Llama", dtype)
    for buffer in candidate.buffers():
        buffer.zero_()
    return baseline, candidate


@mistake("rotary_emb", "rope_config")
def rope_theta_is_the_default(dtype):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    return build("Llama", dtype, rope_parameters=rope), build("Llama", dtype)


@mistake("^transformer", "other_positions")
def left_padding_shifts_positions(dtype):
    torch.manual_seed(0)
    baseline = (
        hf.GPT2LMHeadModel(
            hf.GPT2Config(
                vocab_size=300, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
            )
        )
        .to(dtype)
        .eval()
    )
    candidate, mask = copy.deepcopy(baseline), torch.ones_like(IDS)
    mask[1, :9] = 0
    places = {baseline: (mask.cumsum(1) - 1).clamp(min=0), candidate: None}
    return baseline, candidate, lambda m: m(IDS, attention_mask=mask, position_ids=places[m])


@mistake("patch_embeddings", "zeroed_weights")
def patch_embedding_lacks_a_plane(dtype):
    baseline, images = tiny.vit().to(dtype), torch.randn(2, 3, 32, 32).to(dtype)
    candidate = copy.deepcopy(baseline)
    each(candidate, "patch_embeddings.projection")[0].weight.data[:, 1] = 0
    return baseline, candidate, lambda model: model(images)


@mistake(r"mlp\.gate$", "attribute", "gain")
def routing_scale_is_left_at_one(dtype):
    baseline, candidate = deepseek(dtype)
    candidate.model.layers[1].mlp.gate.routed_scaling_factor = 1.0
    return baseline, candidate
