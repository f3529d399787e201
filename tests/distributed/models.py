"""A small decoder, and the hand-written tensor-parallel forms that engines make of it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCABULARY, HIDDEN, INNER, HEADS, KV_HEADS, HEAD, LAYERS = 200, 128, 320, 8, 4, 16, 4


def attend(q, k, v):
    q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(HIDDEN, HEADS * HEAD)
        self.k_proj = nn.Linear(HIDDEN, KV_HEADS * HEAD)
        self.v_proj = nn.Linear(HIDDEN, KV_HEADS * HEAD)
        self.o_proj = nn.Linear(HEADS * HEAD, HIDDEN)

    def forward(self, x):
        return self.o_proj(attend(self.q_proj(x), self.k_proj(x), self.v_proj(x)))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(HIDDEN, INNER)
        self.up_proj = nn.Linear(HIDDEN, INNER)
        self.down_proj = nn.Linear(INNER, HIDDEN)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(HIDDEN), Attention()
        self.mlp_norm, self.mlp = nn.RMSNorm(HIDDEN), MLP()

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    """A pipeline stage deletes the parts that it does not run."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleDict({str(index): Layer() for index in range(LAYERS)})
        self.norm = nn.RMSNorm(HIDDEN)
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for layer in self.layers.values():
            x = layer(x)
        return self.lm_head(self.norm(x)) if self.lm_head else x


def own_share(tensor, dim, rank=None):
    rank = dist.get_rank() if rank is None else rank
    return tensor.detach().chunk(dist.get_world_size(), dim)[rank].clone()


class ColumnParallel(nn.Module):
    """This rank's share of the outputs of one or more projections."""

    def __init__(self, *linears, rank=None):
        super().__init__()
        self.weight = nn.Parameter(torch.cat([own_share(x.weight, 0, rank) for x in linears]))
        self.bias = nn.Parameter(torch.cat([own_share(x.bias, 0, rank) for x in linears]))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class RowParallel(nn.Module):
    """With `reduces` off, it returns a partial sum, which holds the bias on rank 0 alone."""

    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(own_share(linear.weight, 1))
        self.bias = linear.bias
        self.adds_bias = dist.get_rank() == 0
        self.reduces = True

    def forward(self, x):
        partial = F.linear(x, self.weight, self.bias if self.adds_bias else None)
        if self.reduces:
            dist.all_reduce(partial)
        return partial


class FusedAttention(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.q_size = HEADS * HEAD // dist.get_world_size()
        self.kv_size = KV_HEADS * HEAD // dist.get_world_size()
        self.qkv_proj = ColumnParallel(attention.q_proj, attention.k_proj, attention.v_proj)
        self.o_proj = RowParallel(attention.o_proj)

    def forward(self, x):
        parts = self.qkv_proj(x).split([self.q_size, self.kv_size, self.kv_size], -1)
        return self.o_proj(attend(*parts))


class FusedMLP(nn.Module):
    """It sums its projection's partial results itself."""

    def __init__(self, mlp):
        super().__init__()
        self.gate_up_proj = ColumnParallel(mlp.gate_proj, mlp.up_proj)
        self.down_proj = RowParallel(mlp.down_proj)
        self.down_proj.reduces = False

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        total = self.down_proj(F.silu(gate) * up)
        dist.all_reduce(total)
        return total


def decoder():
    torch.manual_seed(0)
    return Decoder().eval()


def token_ids():
    return torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(1))


def sharded():
    model = decoder()
    for layer in model.layers.values():
        for block in (layer.attention, layer.mlp):
            *columns, (last, row) = list(block.named_children())
            for name, linear in columns:
                setattr(block, name, ColumnParallel(linear))
            setattr(block, last, RowParallel(row))
    return model


def fused():
    model = decoder()
    for layer in model.layers.values():
        layer.attention, layer.mlp = FusedAttention(layer.attention), FusedMLP(layer.mlp)
    return model
