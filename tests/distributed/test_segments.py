"""Which widths a rank's share of a fused projection is cut into."""

from types import SimpleNamespace

import pytest
from torch import nn

from layerdiff.capture.model import parallel
from layerdiff.capture.model.fused import fused_widths
from layerdiff_core.records import Segment


def block(cls, projections, **attributes):
    parent = type(cls, (nn.Module,), {})()
    for name, (inputs, outputs) in projections.items():
        parent.add_module(name, nn.Linear(inputs, outputs, device="meta"))
    vars(parent).update(attributes)
    return {
        name: fused_widths(name, child, parent, child.out_features)
        for name, child in parent.named_children()
    }


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"q_size": 32, "kv_size": 16},
        {"split_sizes": [32, 16, 16]},
        {"num_heads": 8, "num_kv_heads": 4},
        {"config": SimpleNamespace(num_attention_heads=8, num_key_value_heads=4)},
    ],
)
def test_an_output_projection_of_the_same_width_is_not_cut(attributes):
    found = block("Attention", {"fused": (64, 64), "out": (32, 64)}, **attributes)
    assert found == {"fused": (32, 16, 16), "out": None}


def test_key_heads_repeated_across_ranks_do_not_keep_the_ratio():
    found = block("Block", {"qkv": (64, 32), "out": (16, 64)}, num_heads=8, num_kv_heads=1)
    assert found["qkv"] == (16, 8, 8)


def test_a_gated_projection_is_halved_and_plain_ones_are_left_whole():
    assert block("MLP", {"w_in": (64, 96), "w_out": (48, 64)})["w_in"] == (48, 48)
    assert block("MLP", {"fc1": (64, 96), "fc2": (96, 64)}) == {"fc1": None, "fc2": None}
    separate = {"q": (64, 64), "k": (64, 16), "v": (64, 16), "o": (64, 64)}
    assert block("Attention", separate, q_size=32, kv_size=16) == dict.fromkeys(separate)


@pytest.mark.parametrize(("copies", "offsets"), [(1, [96, 152, 184]), (2, [96, 136, 152])])
def test_an_engines_projection_gives_each_parts_place(copies, offsets):
    layer = nn.Module()
    vars(layer).update(output_partition_sizes=[32, 8, 8], tp_size=4, tp_rank=3)
    vars(layer).update(gather_output=False, num_kv_head_replicas=copies)
    segments = tuple(map(Segment, [32, 8, 8], offsets))
    assert parallel.sharding(layer, "qkv_proj", None) == parallel.Sharding("shard", segments)
