"""Llama 3 8B as a serving engine runs it: fused projections, and in-place rotary and add-norm.

The weights are random.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

HIDDEN, INNER, HEADS, KV_HEADS, HEAD, VOCABULARY, CONTEXT = 4096, 14336, 32, 8, 128, 128256, 512
LARGEST_BATCH = 256


@triton.jit
def _add_norm(x, residual, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    total = tl.load(x + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)
    tl.store(residual + at, total)
    tl.store(x + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + 1e-5))


@triton.jit
def _rotate(qkv, positions):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, 64)[None, :]
    at = qkv + row * 6144 + (tl.program_id(1) * 8 + tl.arange(0, 8)[:, None]) * 128 + i
    a, b = tl.load(at).to(tl.float32), tl.load(at + 64).to(tl.float32)
    angle = tl.load(positions + row) * tl.exp(i * -0.205)
    tl.store(at, a * tl.cos(angle) - b * tl.sin(angle))
    tl.store(at + 64, b * tl.cos(angle) + a * tl.sin(angle))


@triton.jit
def _gate(gate_up, out, INNER: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    gate = tl.load(gate_up + row * 2 * INNER + i).to(tl.float32)
    up = tl.load(gate_up + row * 2 * INNER + INNER + i)
    tl.store(out + row * INNER + i, gate * tl.sigmoid(gate) * up)


class AddNorm(nn.Module):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        _add_norm[(len(x),)](x, residual, HIDDEN, num_warps=8)
        return x, residual


class Rotary(nn.Module):
    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        _rotate[(len(q), (HEADS + KV_HEADS) // 8)](q, positions)
        return q, k


class Attend(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kv = torch.randn(2, LARGEST_BATCH, KV_HEADS, CONTEXT, HEAD)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attend, rows = nn.functional.scaled_dot_product_attention, len(q)
        if rows > LARGEST_BATCH:  # one long prompt
            q, k, v = (each.view(1, rows, -1, HEAD).transpose(1, 2) for each in (q, k, v))
            return (
                attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).reshape(rows, -1)
            )
        return attend(q.view(rows, KV_HEADS, -1, HEAD), *self.kv[:, :rows]).reshape(rows, -1)


class Gate(nn.Module):
    def forward(self, gate_up: Tensor) -> Tensor:
        gated = gate_up.new_empty(len(gate_up), INNER)
        _gate[(len(gate_up), INNER // 1024)](gate_up, gated, INNER)
        return gated


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv_proj = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD, bias=False)
        self.rotary_emb, self.attn = Rotary(), Attend()
        self.o_proj = nn.Linear(HIDDEN, HIDDEN, bias=False)

    def forward(self, positions: Tensor, x: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).split([HIDDEN, KV_HEADS * HEAD, KV_HEADS * HEAD], -1)
        return self.o_proj(self.attn(*self.rotary_emb(positions, q, k), v))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = AddNorm(), Attention()
        self.post_attention_layernorm = AddNorm()
        self.mlp = nn.Sequential(
            nn.Linear(HIDDEN, 2 * INNER, bias=False), Gate(), nn.Linear(INNER, HIDDEN, bias=False)
        )

    def forward(self, positions: Tensor, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x), residual)
        return self.mlp(x), residual


class Llama(nn.Module):
    """As in vLLM, logits come from a call of their own, outside the graph."""

    def __init__(self, layers: int = 32) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm, self.lm_head = AddNorm(), nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        x = self.embed_tokens(input_ids)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(positions, x, residual)
        return self.norm(x, residual)[0]
