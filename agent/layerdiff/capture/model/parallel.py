"""Where this process and its tensors stand among the ranks of a distributed model."""

from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import Module

from layerdiff.capture.model.fused import fused_widths, matrix_shape
from layerdiff.capture.model.inspection import peek, wrapped_layer
from layerdiff.capture.state.launch import rank_and_world_size
from layerdiff_core.records import Segment

Placement = Literal["", "replica", "shard", "partial"]

_SUM = ("Partial", "sum")


class Stripe(NamedTuple):
    """A rank's run of indices along one dimension, other than the last, of a whole tensor."""

    shape: tuple[int, ...]
    dimension: int
    start: int


class Sharding(NamedTuple):
    """How a tensor's rows relate to those of the unsharded model."""

    placement: Placement = ""
    segments: tuple[Segment, ...] = ()  # ignored unless their widths add up to the row's
    stripe: Stripe | None = None


def unwrap(tensor: Any) -> tuple[torch.Tensor, Sharding | None]:
    """This rank's part of a tensor of some subclass. It starts no collective."""
    found = None
    if hasattr(tensor, "_local_tensor"):
        tensor, found = tensor._local_tensor, _of_dtensor(tensor)
    if hasattr(tensor, "trigger_wait"):  # a collective's result, which its first reader waits for
        tensor = tensor.trigger_wait()
    return tensor, found


def sharding(module: Module, name: str, parent: Module | None) -> Sharding | None:
    """How a module's main output is split, if the module says. Asked once for each module."""
    layer = wrapped_layer(module)
    if peek(layer, "output_partition_sizes") and (
        peek(layer, "tp_size") or peek(layer, "tp_group")
    ):
        return _of_engine_projection(layer)
    if parent is None or rank_and_world_size()[1] == 1 or (shape := matrix_shape(module)) is None:
        return None
    widths = fused_widths(name, module, parent, shape[0])
    return Sharding("", tuple(map(Segment, widths))) if widths else None


def _of_dtensor(tensor: Any) -> Sharding | None:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    spread = [(axis, p) for axis, p in enumerate(tensor.placements) if not p.is_replicate()]
    if not spread:
        return Sharding("replica")
    for _, placement in spread:
        if placement.is_partial() and (type(placement).__name__, placement.reduce_op) != _SUM:
            raise ValueError(f"its placement {placement} is no plain sum")
    if any(placement.is_partial() for _, placement in spread):
        return Sharding("partial")
    axis, placement = spread[0]
    if len(spread) > 1 or type(placement).__name__ != "Shard":
        return None
    dimension = placement.dim % len(shape)
    start = min(
        -(-shape[dimension] // mesh.size(axis)) * mesh.get_local_rank(axis), shape[dimension]
    )
    if dimension == len(shape) - 1:
        return Sharding("shard", (Segment(tensor._local_tensor.shape[-1], start),))
    return Sharding(stripe=Stripe(shape, dimension, start))


def _of_engine_projection(module: Module) -> Sharding | None:
    """vLLM's and SGLang's parallel linear layers."""
    group = peek(module, "tp_group")
    ranks = peek(module, "tp_size") or peek(group, "world_size", 1)
    rank = peek(module, "tp_rank", peek(group, "rank_in_group", 0))
    if ranks == 1:
        return None
    if (reduces := peek(module, "reduce_results")) is not None:
        # The caller can put the sum off, so only a module that never makes it is certain.
        return None if reduces else Sharding("partial")
    if peek(module, "gather_output", True):
        return None
    widths = list(peek(module, "output_partition_sizes"))
    # With fewer key heads than ranks, neighbouring ranks hold the same one.
    copies = [1] * len(widths)
    copies[1:3] = [peek(module, "num_kv_head_replicas", 1)] * len(copies[1:3])
    wholes = [width * ranks // count for width, count in zip(widths, copies, strict=True)]
    segments = [
        Segment(width, start + rank // count * width)
        for width, count, start in zip(widths, copies, accumulate([0, *wholes]), strict=False)
    ]
    return Sharding("shard", tuple(segments))
