"""Faults of a known shape, planted in one module of a Llama."""

import copy

import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama

from layerdiff import isolate
from tests.support import tiny_models as tiny

HEAD = 24
Q, O, UP, DOWN = "self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"  # noqa: E741


def output(change):
    return lambda model, path: tiny.alter(model, path, change)


def at(columns, change, rows=slice(None)):
    def altered(out):
        result = out.clone()
        result[:, rows, columns] = change(out)[:, rows, columns]
        return result

    return output(altered)


def heads(change):
    return output(lambda out: change(out.unflatten(-1, (-1, HEAD))).flatten(2))


def attribute(name, value):
    return lambda model, path: setattr(model.get_submodule(path), name, value)


def weight_from(other, swap=False):
    def plant(model, path):
        ours, theirs = model.get_submodule(path), model.get_submodule(other(path))
        ours.weight, theirs.weight = theirs.weight, ours.weight if swap else theirs.weight

    return plant


def transposed(model, path):
    weight = model.get_submodule(path).weight
    weight.data = weight.data.T.contiguous()


def narrow(model, path):
    linear = model.get_submodule(path)
    linear.forward = lambda x: F.linear(x.to(torch.float8_e4m3fn).to(x), linear.weight)


def patched(name, function):
    def plant(model, path):
        module, right = model.get_submodule(path), getattr(modeling_llama, name)
        module.register_forward_pre_hook(lambda *_: setattr(modeling_llama, name, function))
        module.register_forward_hook(lambda *_: setattr(modeling_llama, name, right))

    return plant


def interleaved(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


# The pattern that should be named, where, and how to plant it. None is "no known pattern".
FAULTS = [
    ("gain", UP, output(lambda out: out * 1.06)),
    ("offset", DOWN, output(lambda out: out + 0.1)),
    ("gain_per_head", Q, at(slice(24, 48), lambda out: out * 1.3)),
    ("offset_per_head", Q, at(slice(48, 72), lambda out: out - 0.3)),
    (
        "gain_per_channel",
        UP,
        output(lambda out: out * torch.arange(192).sin().div(5).add(1).to(out)),
    ),
    ("offset_per_channel", O, output(lambda out: out + torch.arange(96).cos().div(8).to(out))),
    ("zeroed_channels", UP, at(slice(5, 14), torch.zeros_like)),
    ("zeroed_heads", Q, at(slice(72, 96), torch.zeros_like)),
    ("zeroed_tile", DOWN, at(slice(32, 64), torch.zeros_like, slice(8, 12))),
    (
        "stale_channels",
        UP,
        at(slice(160, 192), lambda out: torch.cat([out[:, :1], out[:, :-1]], 1)),
    ),
    ("permuted_heads", Q, heads(lambda out: out[:, :, [1, 0, 3, 2]])),
    ("gqa_order", Q, heads(lambda out: out[:, :, [0, 2, 1, 3]])),
    ("rope_layout", Q, heads(lambda out: out.unflatten(-1, (2, -1)).transpose(-1, -2))),
    ("permuted_channels", DOWN, output(lambda out: out.roll(3, -1))),
    ("shifted_rows", O, output(lambda out: out.roll(1, 1))),
    ("rows_of_another_request", DOWN, output(lambda out: out[:1].expand_as(out).clone())),
    ("transposed_weight", O, transposed),
    ("swapped_weights", UP, weight_from(lambda path: path.replace("up_", "gate_"), swap=True)),
    ("weights_of_another_module", DOWN, weight_from(lambda path: path.replace(".1.", ".0."))),
    ("activation", "mlp.act_fn", attribute("forward", F.gelu)),
    ("epsilon", "input_layernorm", attribute("variance_epsilon", 0.3)),
    ("narrower_dtype", UP, narrow),
    ("rope_layout", "self_attn", patched("rotate_half", interleaved)),
    ("gqa_order", "self_attn", patched("repeat_kv", lambda x, n: x.repeat(1, n, 1, 1))),
    ("attention_scale", "self_attn", attribute("scaling", 0.15)),
    (None, UP, output(lambda out: out + 0.1 * torch.randn_like(out))),
    (None, DOWN, output(lambda out: out.clamp(-0.4, 0.6) * out.cos())),
]


def named_cause(fault, dtype, seed=0):
    _, part, plant = fault
    baseline, path = tiny.llama(num_hidden_layers=2).to(dtype), f"model.layers.1.{part}"
    baseline.set_attn_implementation("eager")
    candidate, ids = (
        copy.deepcopy(baseline),
        torch.cat([tiny.ids(20, seed), tiny.ids(20, seed + 50)]),
    )
    plant(candidate, path)
    report = isolate(baseline, candidate, torch.no_grad()(lambda model: model(ids)))
    (culprit,) = (each for each in report.culprits if each.module == path)
    return culprit.causes[0].pattern if culprit.causes else None
