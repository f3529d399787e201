"""Faults that fit any model. `size` is the relative error, for the kinds that have one."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

LINEAR = r"^(Linear|Conv1D)$"
NORM = r"Norm(2d)?$"
ACTIVATION = r"Activation$|^ReLU$"
BLOCK = r"(DecoderLayer|Block|BertLayer|RobertaLayer|v2Layer|MLP)$"
ATTENTION = r"Attention$"
ROUTER = r"Router$"
EXPERTS = r"Experts$|NaiveMoe$"
SCAN = r"Mixer$"


@dataclass(frozen=True)
class Kind:
    classes: str
    plant: Callable[[torch.nn.Module, float], None]
    only: str = ""  # the dtype or family that it needs

    def targets(self, model: torch.nn.Module) -> list[str]:
        return [
            name
            for name, module in model.named_modules()
            if re.search(self.classes, type(module).__name__)
            and re.search(r"\.\d+(\.|$)", name)
            and not re.search(r"experts\.act_fn$|mixer\.act$", name)  # their rows are no token's
            and (self.classes != ATTENTION or hasattr(module, "scaling"))
        ]


def on_output(change):
    def plant(module, size):
        forward = module.forward

        def altered(*args, **kwargs):
            out = forward(*args, **kwargs)
            main = out[0] if isinstance(out, tuple) else out
            main = change(main.float(), size).to(main.dtype)
            return (main, *out[1:]) if isinstance(out, tuple) else main

        module.forward = altered

    return plant


def _row_size(out):
    return out.square().mean(-1, keepdim=True).sqrt()


def _noise(out, size):
    return out + size * _row_size(out) * torch.randn_like(out)


def _offset(out, size):
    direction = torch.randn(out.shape[-1], generator=torch.Generator().manual_seed(0))
    return out + size * _row_size(out).median() * direction


def _one_row(module, size):
    seen = 0

    def tenth_row(out, size):
        nonlocal seen
        row, seen = 9 - seen, seen + out.shape[1]
        if 0 <= row < out.shape[1]:
            out = out.clone()
            out[:, row] = _noise(out[:, row], 1.0)
        return out

    on_output(tenth_row)(module, size)


def _late_rows(out, size):
    start = out.shape[1] * 2 // 3
    return torch.cat([out[:, :start], _noise(out[:, start:], size)], dim=1)


def _overflow(out, size):
    scale = 2 * 65504 / out.abs().max()
    return (out * scale).half().float() / scale


def _quantize(module, size):
    weight = module.weight.data.float()
    step = weight.square().mean().sqrt() * size * 12**0.5
    module.weight.data = ((weight / step).round() * step).to(module.weight.dtype)


def _drop_tile(module, size):
    forward = module.forward

    def dropped(x):
        columns = max(x.shape[-1] // 16, 16)
        return forward(F.pad(x[..., :-columns], (0, columns)))

    module.forward = dropped


def _swap_activation(module, size):
    module.forward = F.gelu if "SiLU" in type(module).__name__ else F.silu


def _scale_attention(module, size):
    module.scaling *= 0.5


def _on_choices(change):
    """A router returns its scores, the chosen experts' weights, and their ids."""

    def plant(module, size):
        module.register_forward_hook(lambda _, args, out: (out[0], *change(*out)))

    return plant


def _shift_ids(scores, weights, ids):
    return weights, (ids + 1) % scores.shape[-1]


def _replace_last_choice(scores, weights, ids):
    ids = ids.clone()
    ids[:, -1] = scores.argmin(-1)
    return weights, ids


def _spoil_expert(module, size):
    module.down_proj.data[3] *= 2


def _slow_decay(module, size):
    """The state forgets too slowly, with the checkpoint's weights unchanged."""
    forward = module.forward

    def slowed(*args, **kwargs):
        kept = module.A_log.data
        module.A_log.data = kept - 3
        try:
            return forward(*args, **kwargs)
        finally:
            module.A_log.data = kept

    module.forward = slowed


KINDS = {
    "gain": Kind(f"{LINEAR}|{NORM}|^Conv2d$", on_output(lambda out, size: out * (1 + size))),
    "noise": Kind(f"{LINEAR}|{NORM}|{ACTIVATION}", on_output(_noise)),
    "offset": Kind(LINEAR, on_output(_offset)),
    "late_rows": Kind(LINEAR, on_output(_late_rows)),
    "decode_only": Kind(
        f"{LINEAR}|{ATTENTION}",
        on_output(lambda out, size: _noise(out, size) if out.shape[1] == 1 else out),
        only="decoder",
    ),
    "quantized_weight": Kind(LINEAR, _quantize),
    "block_gain": Kind(BLOCK, on_output(lambda out, size: out * (1 + size))),
    "one_row": Kind(LINEAR, _one_row),
    "zeros": Kind(LINEAR, on_output(lambda out, size: out * 0)),
    "shifted": Kind(f"{LINEAR}|MLP$", on_output(lambda out, size: out.roll(1, -1))),
    "overflow": Kind(LINEAR, on_output(_overflow)),
    "dropped_tile": Kind(LINEAR, _drop_tile),
    "wrong_activation": Kind(ACTIVATION, _swap_activation),
    "attention_scale": Kind(ATTENTION, _scale_attention),
    "shifted_ids": Kind(ROUTER, _on_choices(_shift_ids)),
    "wrong_last_choice": Kind(ROUTER, _on_choices(_replace_last_choice)),
    "routing_weights": Kind(ROUTER, _on_choices(lambda _, weights, ids: (weights * 0.7, ids))),
    "bad_expert": Kind(EXPERTS, _spoil_expert),
    "experts_noise": Kind(EXPERTS, on_output(_noise)),
    "slow_decay": Kind(SCAN, _slow_decay),
    "downcast": Kind(LINEAR, on_output(lambda out, size: out.bfloat16()), only="float32"),
}
