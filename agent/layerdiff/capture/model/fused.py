"""The parts of a hand-written fused projection, read from sizes that add up to its width.

A row can be joined from its segments again, so a cut is harmless where nothing is sharded.
"""

import re
from collections.abc import Iterator

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from layerdiff.capture.model.inspection import peek

QKV = re.compile(r"qkv|query_key_value|c_attn|in_proj", re.IGNORECASE)
GATED = re.compile(r"gate_?up|up_?gate|w1_?[23]", re.IGNORECASE)
ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)

HEADS = ("num_heads", "n_heads", "n_head", "num_attention_heads", "num_local_heads", "heads")
KV_HEADS = ("num_kv_heads", "n_kv_heads", "num_key_value_heads", "num_local_kv_heads", "kv_heads")


def fused_widths(name: str, module: Module, parent: Module, width: int) -> tuple[int, ...] | None:
    """The widths of the parts on this rank, or None if the module is not known to be fused."""
    for widths in _candidates(name, module, parent, width):
        if len(widths) > 1 and min(widths) > 0 and sum(widths) == width:
            return widths
    return None


def _candidates(name: str, module: Module, parent: Module, width: int) -> Iterator[tuple[int, ...]]:
    yield from _listed_sizes(module)
    projections = [child for child in parent.children() if matrix_shape(child)]
    # An output projection's width can add up by chance, so the parent's sizes are read only for
    # a module that is named as fused, or is the one projection before the output's.
    alone = len(projections) == 2 and projections[0] is module
    if not (alone or QKV.search(name) or GATED.search(name)):
        return
    yield from _listed_sizes(parent)
    last = matrix_shape(projections[-1]) if projections[-1] is not module else None
    attends = QKV.search(name) or ATTENTION.search(type(parent).__name__)
    if GATED.search(name) or not attends:
        if last:
            yield last[1], last[1]
        return
    for holder in (module, parent, peek(parent, "config")):
        q, kv = _number(holder, ("q_size", "q_dim")), _number(holder, ("kv_size", "kv_dim"))
        yield q, kv, kv
        heads, kv_heads = _number(holder, HEADS), _number(holder, KV_HEADS)
        # Sharding keeps the ratio of heads, unless it repeats key heads on several ranks.
        if heads and kv_heads and (not last or last[1] * (heads + 2 * kv_heads) == width * heads):
            kv = width * kv_heads // (heads + 2 * kv_heads)
            yield width * heads // (heads + 2 * kv_heads), kv, kv
    if last:  # the output projection reads one value for each of the query's
        yield last[1], (width - last[1]) // 2, (width - last[1]) // 2


def matrix_shape(module: Module) -> tuple[int, int] | None:
    """The outputs and inputs of a projection with one weight matrix."""
    weight = peek(module, "weight")
    if isinstance(weight, Tensor) and not is_lazy(weight) and weight.dim() == 2:
        return weight.shape[0], weight.shape[1]
    return None


def _listed_sizes(module: Module) -> Iterator[tuple[int, ...]]:
    for name, value in vars(module).items():
        if (
            isinstance(value, list | tuple)
            and re.search(r"size|split|width|part|section|dims", name)
            and all(type(item) is int for item in value)
        ):
            yield tuple(value)


def _number(holder: object, names: tuple[str, ...]) -> int:
    values = (peek(holder, name) for name in names)
    return next((value for value in values if type(value) is int), 0)
