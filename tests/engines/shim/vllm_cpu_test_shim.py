"""Test-only: plain-torch stand-ins for the CPU kernels that vLLM's PyPI (CUDA) wheel lacks.

Attention has no ALiBi, soft cap, sinks or fp8 cache. Experts are gated by SiLU, with no bias.
"""

import os
from contextlib import suppress
from itertools import pairwise

import torch

_lib = None


def _slot_mapping(query_start_loc, positions, block_table, slot_mapping, block_size):
    q = query_start_loc.tolist()
    for i, (a, b) in enumerate(pairwise(q)):
        p = positions[a:b]
        slot_mapping[a:b] = block_table[i][p // block_size].long() * block_size + p % block_size


def _rope(positions, query, key, head_size, cos_sin_cache, is_neox):
    cos, sin = cos_sin_cache[positions.flatten()].unsqueeze(1).chunk(2, -1)
    d = cos.shape[-1]
    for t in (query, key):  # in place, as the real kernel is
        if t is not None:
            t = t.view(cos.shape[0], -1, head_size)
            a, b = (
                (t[..., :d], t[..., d : 2 * d])
                if is_neox
                else (t[..., 0 : 2 * d : 2], t[..., 1 : 2 * d : 2])
            )
            x, y = a * cos - b * sin, b * cos + a * sin
            a.copy_(x)
            b.copy_(y)


def _cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    n = key_cache.shape[2]
    keep = (slot_mapping[: key.shape[0]] >= 0).nonzero().flatten()
    s = slot_mapping[keep]
    key_cache[s // n, :, s % n] = key[keep]
    value_cache[s // n, :, s % n] = value[keep]


def _attention(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    alibi_slopes,
    sliding_window,
    block_table,
    softcap,
    s_aux,
    **_,
):
    assert alibi_slopes is None and not softcap and s_aux is None
    q, n = query_start_loc.tolist(), key_cache.shape[2]
    for i, length in enumerate(seq_lens.tolist()):
        a, b = q[i], q[i + 1]
        blocks = block_table[i, : -(-length // n)].long()
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        back = torch.arange(length - (b - a), length)[:, None] - torch.arange(length)
        mask = (back >= 0) & (back < (sliding_window if sliding_window > 0 else length))
        mask = mask if causal else None
        output[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def _unpacked(weight, packed, isa):
    packed.copy_(weight)


def _experts(out, rows, w13, w2, w13_bias, w2_bias, weights, chosen, skip_weighted, act, isa):
    assert act == "silu" and w13_bias is None and w2_bias is None and not skip_weighted
    total = torch.zeros(rows.shape)
    for expert in chosen[chosen >= 0].unique().tolist():
        row, slot = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (rows[row] @ w13[expert].T).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
        total.index_add_(0, row, result * weights[row, slot, None])
    out.copy_(total)


def _gumbel(logits, seeds):
    return torch.stack(
        [
            (
                row
                - torch.empty_like(row)
                .exponential_(generator=torch.Generator().manual_seed(s))
                .log()
            ).argmax()
            for row, s in zip(logits, seeds.tolist(), strict=True)
        ]
    )


def _mend_interpreter():
    """Triton's interpreter makes integers of a scalar's `&` with a mask, then refuses them."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    load = InterpreterBuilder.create_masked_load

    def masked_load(builder, pointers, mask, *rest):
        return load(builder, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *rest)

    InterpreterBuilder.create_masked_load = masked_load


def register():
    global _lib
    if (
        _lib
        or os.environ.get("VLLM_TARGET_DEVICE") != "cpu"
        or hasattr(torch.ops._C, "init_cpu_memory_env")
    ):
        return
    _lib = torch.library.Library("_C", "FRAGMENT")
    for schema, fn in [
        ("init_cpu_memory_env(int[] nodes) -> ()", lambda nodes: None),
        (
            "compute_slot_mapping_kernel_impl"
            "(Tensor q, Tensor p, Tensor t, Tensor(a!) s, int n) -> ()",
            _slot_mapping,
        ),
        ("greedy_argmax(Tensor logits) -> Tensor", lambda logits: logits.argmax(-1)),
        ("fused_gumbel_argmax(Tensor logits, Tensor seeds) -> Tensor", _gumbel),
        (
            "rotary_embedding"
            "(Tensor p, Tensor(a!) q, Tensor(b!)? k, int h, Tensor c, bool neox) -> ()",
            _rope,
        ),
        (
            "prepack_moe_weight(Tensor weight, Tensor(a!) packed, str isa) -> ()",
            _unpacked,
        ),
        (
            "cpu_fused_moe(Tensor(a!) out, Tensor rows, Tensor w13, Tensor w2, Tensor? b13, "
            "Tensor? b2, Tensor weights, Tensor chosen, bool skip, str act, str isa) -> ()",
            _experts,
        ),
    ]:
        _lib.impl(_lib.define(schema), fn, "CompositeExplicitAutograd")
    torch.library.register_fake("_C::cpu_fused_moe", lambda *_: None, lib=_lib)
    with suppress(ImportError):
        _mend_interpreter()
    try:
        from vllm import _cpu_ops as ops  # 0.35
    except ImportError:
        from vllm import _custom_ops as ops
    ops.cpu_attn_get_scheduler_metadata = lambda *a, **k: torch.empty(0)
    ops.cpu_attn_reshape_and_cache = _cache
    ops.cpu_attention_with_kv_cache = _attention
    # 0.32.0's own no-Triton fallback for this kernel takes its arguments in a stale order.
    try:
        from vllm.v1.worker.block_table import BlockTable
    except ModuleNotFoundError:  # the V1 runner is gone in 0.35
        return
    BlockTable.compute_slot_mapping = lambda self, num_reqs, query_start_loc, positions: (
        _slot_mapping(
            query_start_loc[: num_reqs + 1],
            positions,
            self.block_table.gpu,
            self.slot_mapping.gpu,
            self.block_size,
        )
    )
