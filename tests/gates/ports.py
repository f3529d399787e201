"""GPT-2 written again: other names, separate projections, and Linear in place of Conv1D."""

import torch
import torch.nn.functional as F
from torch import nn


def linear(weight, bias):
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


def norm(theirs):
    layer = nn.LayerNorm(theirs.normalized_shape)
    layer.load_state_dict(theirs.state_dict())
    return layer


class Mixer(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        parts = theirs.c_attn.weight.chunk(3, 1), theirs.c_attn.bias.chunk(3)
        self.query, self.key, self.value = map(linear, *parts)
        self.out = linear(theirs.c_proj.weight, theirs.c_proj.bias)
        self.size, self.scale = theirs.head_dim, None

    def forward(self, x):
        parts = (self.query, self.key, self.value)
        heads = (part(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Dense(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.wide, self.back = (linear(p.weight, p.bias) for p in (theirs.c_fc, theirs.c_proj))
        self.form = "tanh"

    def forward(self, x):
        return self.back(F.gelu(self.wide(x), approximate=self.form))


class Stage(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.first, self.mixer = norm(theirs.ln_1), Mixer(theirs.attn)
        self.second, self.dense = norm(theirs.ln_2), Dense(theirs.mlp)

    def forward(self, x):
        x = x + self.mixer(self.first(x))
        return x + self.dense(self.second(x))


class Port(nn.Module):
    def __init__(self, model):
        super().__init__()
        theirs = model.transformer
        self.words, self.places = (
            nn.Embedding.from_pretrained(t.weight) for t in (theirs.wte, theirs.wpe)
        )
        self.stages, self.last = nn.Sequential(*map(Stage, theirs.h)), norm(theirs.ln_f)

    def forward(self, idx):
        x = self.words(idx) + self.places(torch.arange(idx.shape[1]))
        return F.linear(self.last(self.stages(x)), self.words.weight)
