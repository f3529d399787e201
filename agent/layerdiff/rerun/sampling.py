"""Cutting a large operator call down to some of its independent rows and columns."""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerdiff.rerun.errors import Unchecked
from layerdiff.rerun.schemas import facts
from layerdiff.rerun.structure import tensors_in

# A direction along which results are independent: its dimension, counted from the end, in each
# argument that has it. The result's is under "".
Axis = dict[str, int]

_PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_ELEMENTWISE = frozenset({"_to_copy", "copy", "fill", "zero", "gelu", "silu", "masked_fill"})
_ALONG_DIM = frozenset(
    {"_softmax", "_log_softmax", "_safe_softmax", "cumsum", "mean", "sum", "amax", "amin", "var"}
    | {"topk", "sort", "argmax", "max", "min", "logsumexp"}
)
_NORMS = frozenset({"native_layer_norm", "_fused_rms_norm"})
_OVERSHOOT = 4  # one row of a very wide tensor may be larger than the limit


class Cut(NamedTuple):
    dim: int
    indices: Tensor

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(self.dim, self.indices.to(tensor.device))


def sample(
    op: Any, given: dict[str, Any], most: int, seed: int
) -> tuple[dict[str, Any], list[Cut]]:
    """Smaller arguments, and the cuts that take the matching part of each result."""
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    name = facts(op).name.removesuffix("_")
    if name in _PRODUCTS:
        left, right = (tensors[each] for each in _PRODUCTS[name])
        tensors[""] = torch.empty(*left.shape[:-1], right.shape[-1], device="meta")
    if all(tensor.numel() <= most for tensor in tensors_in([given, tensors])):
        return given, []

    cuts, chooser = [], random.Random(seed)
    for axis in _axes(op, name, given, tensors):
        members = {n: t for n, t in tensors.items() if n in axis and t.ndim >= -axis[n]}
        members = {n: t for n, t in members.items() if t.shape[axis[n]] > 1}  # not broadcast
        largest = max((tensor.numel() for tensor in members.values()), default=0)
        if largest <= most:
            continue
        size = max(tensor.shape[axis[n]] for n, tensor in members.items())
        indices = _choose(size, max(1, size * most // largest), chooser)
        for n, tensor in members.items():
            group = size // tensor.shape[axis[n]]  # query heads that share a key head
            tensors[n] = Cut(axis[n], indices // group).of(tensor)
        cuts.append(Cut(axis[""], indices))
    tensors.pop("", None)
    given = given | tensors
    if any(tensor.numel() > most * (_OVERSHOOT if cuts else 1) for tensor in tensors_in(given)):
        raise Unchecked("it is over the size limit, and cannot be sampled")
    return given, cuts


def _choose(size: int, count: int, chooser: random.Random) -> Tensor:
    # Always include both ends, since kernels often go wrong at the edges.
    ends = {0, size - 1} if count > 2 else set()
    drawn = chooser.sample(range(size), count - len(ends))
    return torch.tensor(sorted(ends.union(drawn)), device="cpu")


def _axes(op: Any, name: str, given: dict[str, Any], tensors: dict[str, Tensor]) -> list[Axis]:
    if not facts(op).is_aten or not tensors:
        return []
    results = ["", *facts(op).outs]
    if name in _PRODUCTS:
        left, right = _PRODUCTS[name]
        results += ["self"] * (left != "self")  # the bias
        sides = {-3: [left, right], -2: [left], -1: [right]}
        return [dict.fromkeys([*names, *results], dim) for dim, names in sides.items()]
    if name == "embedding":
        return [dict.fromkeys(["weight", *results], -1)]
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return [dict.fromkeys(["", *tensors], dim) for dim in (-4, -3)]
    rank = max(tensor.ndim for tensor in tensors.values())
    if torch.Tag.pointwise in op.tags or name in _ELEMENTWISE:
        return [dict.fromkeys(["", *tensors], dim) for dim in range(-rank, 0)]
    if name in _NORMS:
        leading = range(-rank, -len(given["normalized_shape"]))
        return [{"": dim, "input": dim} for dim in leading]
    along = given.get("dim", -1 if name in ("topk", "sort") else None)
    if name in _ALONG_DIM and along in (-1, rank - 1, [-1], [rank - 1]) and not facts(op).outs:
        shift = "keepdim" in facts(op).parameters and not given.get("keepdim")
        return [{"": dim + shift, "self": dim} for dim in range(-rank, -1)]
    return []
