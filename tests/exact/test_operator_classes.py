import math

import pytest

from layerdiff_core.models.report import Layer
from layerdiff_core.numerics.operator_classes import HEADLINE, classify, grade


@pytest.mark.parametrize(
    ("module", "cls", "expected"),
    [
        ("model.layers.0.mlp.gate", "Linear", "A"),
        ("lm_head", "Linear", "A"),
        ("blocks.1.moe.pick", "MixtralTopKRouter", "A"),
        ("model.layers.0.mlp.gate_proj", "Linear", "D"),
        ("model.layers.0.self_attn.q_norm", "Qwen3RMSNorm", "B"),
        ("transformer.h.0.ln_1", "", "B"),
        ("model.layers.0.self_attn.qkv_proj", "QKVParallelLinear", "C"),
        ("encoder.layer.0.attention.self.value", "Linear", "C"),
        ("model.layers.0.self_attn.o_proj", "Linear", "D"),
        ("", "GPT2LMHeadModel", "D"),
    ],
)
def test_classify(module, cls, expected):
    assert classify(module, cls) == expected


def test_the_last_matching_override_wins():
    assert classify("a.mlp.gate", "Linear", {"Linear": "C", "*.gate": "D", "norm": "B"}) == "D"


@pytest.mark.parametrize(
    ("operator_class", "metrics", "expected"),
    [
        ("A", {"kl": 5e-4}, "safe"),
        ("A", {"kl": 5e-3}, "warn"),
        ("A", {"kl": None, "rel_l2": 0.1}, None),
        ("B", {"angle_deg": 1.0, "norm_ratio": 1.0}, "safe"),
        ("B", {"angle_deg": 0.0, "norm_ratio": 2.0}, "fail"),
        ("C", {"ipd": math.nan}, "fail"),
        ("D", {"snr_db": 20.0}, "warn"),
        ("D", {"snr_db": -math.inf}, "fail"),
        ("D", {"snr_db": None, "rel_l2": 0.0}, "safe"),
        ("D", {"snr_db": 60.0, "nonfinite_rows": 1}, "fail"),
    ],
)
def test_grade(operator_class, metrics, expected):
    assert grade(operator_class, metrics) == expected


def test_each_headline_is_in_the_report():
    assert set(HEADLINE.values()) <= set(Layer.model_fields)
