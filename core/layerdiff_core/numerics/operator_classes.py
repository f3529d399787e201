"""Operator classes A to D: which metric speaks for a module, and how it is graded.

A grade says how large an error is, on a scale that suits quantization. It does not say whether
the module is at fault: verdicts and culprits never rest on it.
"""

import math
import re
from collections.abc import Mapping
from functools import lru_cache

from layerdiff_core.config.rules import Rules
from layerdiff_core.models.report import Grade, OperatorClass

_parse_rule = lru_cache(maxsize=1024)(Rules.parse)

HEADLINE: dict[OperatorClass, str] = {"A": "kl", "B": "angle_deg", "C": "ipd", "D": "snr_db"}

# Each pair is where "safe" ends and where "warn" ends.
_KL = (1e-3, 1e-2)
_ANGLE_DEG = (5.5, 6.5)
_IPD = (0.05, 0.1)  # for the root-of-sums form, which is of the size of a relative error
_REL_L2 = (10 ** (-25 / 20), 10 ** (-18 / 20))  # an SNR of 25 dB and 18 dB

_NORM = re.compile(r"norm(?!al)|^ln(_|\d|$)|_ln$")
# Whole names, so that gate_proj is no router.
_SCORE_NAME = re.compile(
    r"gate|gating|router|wg|lm_head|embed_out|classifier|scores?|(.*_)?(logits|softmax|probs)"
)
_SCORE_CLASS = re.compile(r"(router|softmax|gating|moegate|topkgate|lmhead|logitsprocessor)$")
_ATTENTION_INPUT = re.compile(
    r"(w|to_)?(q|k|v|kv|qk|qkv|query|key|value)(_[ab])?(_proj\w*|_lin|_cache|_states)?"
    r"|c_attn|q_attn|query_key_value|w_pack"
)


def classify(
    module: str, cls: str = "", overrides: Mapping[str, OperatorClass] | None = None
) -> OperatorClass:
    """The class of a module, from its path and class name. The last matching override wins."""
    if overrides:
        for rule, operator_class in reversed(list(overrides.items())):
            if _parse_rule(rule).matches(module, cls):
                return operator_class
    return _by_name(module.rpartition(".")[2].lower(), cls.lower())


@lru_cache(maxsize=4096)
def _by_name(name: str, cls: str) -> OperatorClass:
    if _NORM.search(cls) or _NORM.search(name):
        return "B"
    if _SCORE_NAME.fullmatch(name) or _SCORE_CLASS.search(cls):
        return "A"
    if _ATTENTION_INPUT.fullmatch(name) or cls.startswith("qkv"):
        return "C"
    return "D"


def grade(operator_class: OperatorClass, metrics: Mapping[str, float | None]) -> Grade | None:
    """Grade metrics named as in `report.Layer`. None if the class's metric was not measured."""
    if metrics.get("nonfinite_rows"):
        return "fail"
    rel_l2 = metrics.get("rel_l2")
    if rel_l2 == 0:  # equal rows have no finite SNR
        return "safe"
    value = metrics.get(HEADLINE[operator_class])
    if operator_class == "D":
        error = rel_l2 if value is None else 10 ** min(-value / 20, 300)
        return None if error is None else _on_scale((error, _REL_L2))
    if value is None:
        return None
    if operator_class == "B":
        # An angle is blind to scale, so the length is graded too.
        ratio = metrics.get("norm_ratio")
        return _on_scale((value, _ANGLE_DEG), (0 if ratio is None else abs(ratio - 1), _REL_L2))
    return _on_scale((value, _KL if operator_class == "A" else _IPD))


def _on_scale(*readings: tuple[float, tuple[float, float]]) -> Grade:
    if any(math.isnan(value) or value > warn for value, (_, warn) in readings):
        return "fail"
    return "safe" if all(value < safe for value, (safe, _) in readings) else "warn"
