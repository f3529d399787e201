"""How the tape reads a tensor of each shape and dtype. `shapes` has the rule."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

import torch

from layerdiff.capture.model.grid import Grid
from layerdiff.capture.model.module_info import ANY_WIDTH, ModuleInfo
from layerdiff.capture.model.parallel import Sharding, Stripe
from layerdiff.capture.trace.shapes import TOKENS, Axis, RowSplit, Subset, bounded_rows, split_rows


@dataclass(frozen=True, eq=False)
class TensorView:
    """Made only through caches, so that logs of views compare by identity."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    split: RowSplit
    width: int
    sharding: Sharding | None
    logits: bool
    is_plain: bool  # nothing to do but summarize it as it lies

    @cached_property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """Of each summary taken: the whole row's, then its segments'."""
        segments = self.sharding.segments if self.sharding else ()
        return (self.width, *(segment.width for segment in segments))


@lru_cache(maxsize=1 << 12)
def tensor_view(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    split: RowSplit,
    sharding: Sharding | None,
    logits: bool,
) -> TensorView:
    count = prod(shape) * (1 + dtype.is_complex)
    if not count:
        split = RowSplit(0)
    width = count // split.rows if split.rows else shape[-1] if shape else 0
    if sharding and sum(segment.width for segment in sharding.segments) != width:
        sharding = sharding._replace(segments=())
    narrow_integers = not dtype.is_floating_point and 31 < width <= 512
    is_plain = split.order == "as_is" and not narrow_integers
    return TensorView(shape, dtype, split, width, sharding, logits, is_plain)


@lru_cache(maxsize=1 << 12)
def subset_view(view: TensorView, subset: Subset, rows: int) -> TensorView:
    """A view of only these rows. It takes their shape, so batches of any size share it."""
    inner = 1
    while inner < len(view.shape) and prod(view.shape[-inner:]) < view.width:
        inner += 1
    tail = view.shape[-inner:] if prod(view.shape[-inner:]) == view.width else (view.width,)
    shape = (rows,) if len(view.shape) == 1 and view.width == 1 else (rows, *tail)
    split = view.split._replace(rows=rows, subset=subset, order="as_is")
    return _shared_view(shape, view.dtype, split, view.width, view.sharding, view.logits, False)


_shared_view = lru_cache(maxsize=1 << 12)(TensorView)


class TensorViews(dict[tuple[torch.Size, torch.dtype], TensorView]):
    """One pass's views by shape and dtype. With no grid, there are no tokens to cut by."""

    def __init__(self, grid: Grid | None, head_sizes: frozenset[int] = frozenset()) -> None:
        self._grid, self._head_sizes = grid, head_sizes

    def __missing__(self, key: tuple[torch.Size, torch.dtype]) -> TensorView:
        shape, dtype = tuple(key[0]), key[1]
        split = split_rows(shape, dtype.is_floating_point, self._grid, self._head_sizes)
        found = self[key] = tensor_view(shape, dtype, split, None, False)
        return found

    def read_as(
        self,
        found: TensorView,
        strides: tuple[int, ...],
        info: ModuleInfo | None,
        is_main: bool,
        sharding: Sharding | None,
    ) -> tuple[TensorView, bool] | None:
        """The view of one slot's tensor, and whether to transpose it first. None leaves it out."""
        split, logits = found.split, False
        if sharding is not None and sharding.stripe is not None:
            split = self._split_stripe(sharding.stripe, found)
        if split.order == "skip" and (info is None or info.kind != "dump"):
            return None
        if split.order == "by_stride" and strides[1] >= strides[2]:
            split = RowSplit(split.rows, maybe_gathered=True, maybe_scores=split.maybe_scores)
        if info is not None and is_main:
            sharding = sharding or info.sharding
            logits = info.logits_width in (ANY_WIDTH, found.width) and not found.is_integer
        view = tensor_view(found.shape, found.dtype, split, sharding, logits and found.width > 0)
        return view, split.order in ("heads_first", "by_stride")

    def _split_stripe(self, stripe: Stripe, local: TensorView) -> RowSplit:
        """Cut one rank's share of the tokens by the whole tensor's shape, not by its own."""
        whole = self[torch.Size(stripe.shape), local.dtype].split
        if whole.token_axis != TOKENS or whole.rows != prod(stripe.shape[:-1]):
            return RowSplit(bounded_rows(local.shape))
        rows = stripe._replace(shape=stripe.shape[:-1])
        return RowSplit(prod(local.shape[:-1]), Axis("stripe", local.shape[stripe.dimension], rows))
