"""Discrete decisions, carried from one rerun to another.

Rounding can turn a near tie, and then a router picks another expert. So that two precisions stay
comparable, the wide rerun is made to choose as the narrow one did.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor

from layerdiff.rerun.structure import tensors_in

_CHOOSING = frozenset(
    {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "_to_copy"}
    | {"gt", "ge", "lt", "le", "eq", "ne", "bucketize", "searchsorted"}
)


class Choices:
    """Records decisions, or imposes those of `earlier`."""

    def __init__(self, earlier: "Choices | None" = None) -> None:
        self._earlier = earlier
        self._made: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._made)

    def see(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if name not in _CHOOSING or not isinstance(args[0], Tensor):
            return
        if not args[0].is_floating_point():
            return
        for decision in tensors_in(result):
            if decision.is_floating_point() or decision.is_complex():
                continue
            key = name, decision.shape, decision.dtype
            made = self._made[key]
            earlier = [] if self._earlier is None else self._earlier._made.get(key, [])
            if len(made) < len(earlier):
                decision.copy_(earlier[len(made)])
            made.append(decision.clone())
