"""Blame across what an engine hides or renames, on a model whose calls are seen only by probes."""

from functools import partial

import pytest
import torch
from torch import nn

from layerdiff.capture.hooks import passes
from layerdiff.capture.hooks.compiled import engine_probes
from tests.support import forked
from tests.support import tiny_models as tiny

TOKENS = tiny.ids(48)
LAYER = "model.layers.1."


def as_compiled(model):
    """No inner call passes the agent's wrapper, and probes sit where they would on a GPU."""

    def probed(place, rows):
        output = place.module.forward(rows)
        before, after = rows if place.input else None, output if place.output else None
        passes.record_probe(place.module, (before,), {}, after)
        return output

    for module in list(model.modules())[1:]:
        module._call_impl = module.forward
    for place in engine_probes.choose(model, fuses_across=True):
        place.module._call_impl = partial(probed, place)
    return model


def in_float8(model):
    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            module.weight_scale = nn.Parameter(torch.ones(()))


def on_two_ranks(model):
    for path, module in model.named_modules():
        if path.endswith(("o_proj", "down_proj")):
            module.reduce_results, module.tp_size = True, 2


def compared(tmp_path, baseline, candidate):
    return forked.compare(
        forked.record(tmp_path / "baseline", lambda: baseline(TOKENS)),
        forked.record(tmp_path / "candidate", lambda: candidate(TOKENS)),
    )


@pytest.mark.parametrize(
    ("layout", "faulty", "suspects"),
    [
        (in_float8, "post_attention_layernorm", {"post_attention_layernorm", "mlp"}),
        (in_float8, "mlp.act_fn", {"mlp.act_fn", "mlp"}),
        (on_two_ranks, "self_attn.o_proj", {"self_attn.o_proj", "post_attention_layernorm"}),
    ],
)
def test_every_suspect_is_named_where_probes_are_left_out(tmp_path, layout, faulty, suspects):
    model = tiny.llama()
    module = model.get_submodule(LAYER + faulty)
    forward = module.forward
    module.forward = lambda rows: forward(rows) * torch.linspace(0.5, 1.5, forward(rows).shape[-1])
    layout(model)
    culprits = compared(tmp_path, tiny.llama(), as_compiled(model)).culprits
    assert culprits
    for culprit in culprits:
        assert set(culprit.suspects) == {LAYER + name for name in suspects}
        assert LAYER + faulty in culprit.explanation


def test_the_router_of_a_renamed_block_is_compared(tmp_path):
    model = tiny.cast(tiny.mixtral(), torch.bfloat16)
    for layer in model.model.layers:
        vars(layer)["mlp"] = layer._modules["block_sparse_moe"] = layer._modules.pop("mlp")
    report = compared(tmp_path, tiny.mixtral(), model)
    assert report.verdict == "within_noise"
    assert LAYER + "block_sparse_moe.gate" in {layer.module for layer in report.layers}
