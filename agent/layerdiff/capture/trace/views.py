"""How a tensor is cut into rows, and whose rows they may be, judged by its shape alone."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

import torch

from layerdiff.capture.model.adapter import Grid
from layerdiff.capture.model.module_info import ANY_WIDTH, ModuleInfo
from layerdiff.capture.model.parallel import Sharding, Stripe


class Axis(NamedTuple):
    """A rule that leads from tokens to rows. `tokens.TokenTable` applies it."""

    kind: Literal[
        "tokens", "broadcast", "transposed", "pooled", "tail", "last", "stripe", "encoder",
        "samples", "dump", "found", "inner", "inner_transposed",
    ]  # fmt: skip
    size: int = 0
    stripe: Stripe | None = None  # its shape is that of the rows, and `size` is its length
    subset: "Subset | None" = None


class Subset(NamedTuple):
    """The rows that were read of a tensor: those of the pass's first `size` chosen tokens.

    With no axis, they are simply the tensor's first `size` rows.
    """

    axis: Axis | None
    size: int


TOKENS, BROADCAST, ENCODER = Axis("tokens"), Axis("broadcast"), Axis("encoder")
POOLED = Axis("pooled")

Order = Literal["as_is", "heads_first", "by_stride", "skip"]

_ROWS_PER_TOKEN = 16  # experts see each token a few times
_FEWEST_ROW_LIMIT = 64
_DUMP_ROW_LIMIT = 1 << 16
_CACHE_ELEMENTS = 1 << 27  # an unmapped tensor larger than this is a pool of cached keys


class RowSplit(NamedTuple):
    rows: int
    token_axis: Axis | None = None  # its axis among the pass's own tokens
    encoder_axis: Axis | None = None  # its axis inside an encoder or an image tower
    maybe_gathered: bool = False  # its rows may have been picked from another tensor's
    order: Order = "as_is"
    maybe_scores: bool = False  # as many keys as a head has columns: it may be attention weights
    maybe_routed: bool = False  # taken for tokens × heads, it may be rows sorted by expert
    subset: Subset | None = None  # `rows` then counts only these


@dataclass(frozen=True, eq=False, slots=True)
class TensorView:
    """Made only through caches, so that logs of views compare by identity."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    split: RowSplit
    width: int
    sharding: Sharding | None
    logits: bool
    is_plain: bool  # nothing to do but summarize it as it lies

    @property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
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
    """With only these rows. Its shape is theirs, so that batches of any size share it."""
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
        if self._grid is None:
            rows = _bounded_rows(shape, _DUMP_ROW_LIMIT)
            split = RowSplit(rows, Axis("dump", rows))
        else:
            split = _split(shape, dtype.is_floating_point, self._grid, self._head_sizes)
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
        """For one rank's share of the tokens. Its own shape would mislead."""
        whole = self[torch.Size(stripe.shape), local.dtype].split
        if whole.token_axis != TOKENS or whole.rows != prod(stripe.shape[:-1]):
            return RowSplit(_bounded_rows(local.shape, _DUMP_ROW_LIMIT))
        rows = stripe._replace(shape=stripe.shape[:-1])
        return RowSplit(prod(local.shape[:-1]), Axis("stripe", local.shape[stripe.dimension], rows))


def unmapped(shape: tuple[int, ...], grid: Grid) -> RowSplit:
    tokens = grid.batch * max(grid.length + grid.encoder_length, 1)
    limit = max(_FEWEST_ROW_LIMIT, _ROWS_PER_TOKEN * tokens)
    if not grid.length and len(shape) == 2:  # samples flattened with their patches
        limit = _DUMP_ROW_LIMIT
    return RowSplit(_bounded_rows(shape, limit), maybe_gathered=True)


def _split(shape: tuple[int, ...], floating: bool, grid: Grid, heads: frozenset[int]) -> RowSplit:
    text = _by_tokens(shape, floating, grid, heads) if grid.length else None
    other = None
    if grid.encoder_length:
        encoder = grid._replace(length=grid.encoder_length, pooled=False, kept_logits=0)
        other = _by_tokens(shape, floating, encoder, heads)
        if other and other.order != "skip":
            other = other._replace(
                token_axis=None, encoder_axis=ENCODER if other.token_axis == TOKENS else None
            )
    elif grid.samples and shape and shape[0] == grid.batch:
        each = shape[1] if len(shape) == 3 else 1
        other = RowSplit(
            grid.batch * each, encoder_axis=Axis("samples", each), maybe_gathered=len(shape) <= 3
        )
    elif grid.samples and not grid.length and grid.batch == 1 and len(shape) <= 1:
        other = RowSplit(1, encoder_axis=Axis("samples", 1))
    if text and other and text.rows == other.rows:
        return text._replace(encoder_axis=other.encoder_axis)
    if other and len(shape) == 3 and shape[1] != grid.length:
        return other  # at decode, any [batch, n, width] would pass for one row a token
    if found := text or other:
        return found
    if inner := _inner(shape, floating, grid):
        return inner
    is_cache = len(shape) == 4 and grid.length and shape[0] == grid.batch and shape[3] in heads
    if is_cache or prod(shape) > _CACHE_ELEMENTS:
        return unmapped(shape, grid)._replace(order="skip")
    return unmapped(shape, grid)


def _inner(shape: tuple[int, ...], floating: bool, grid: Grid) -> RowSplit | None:
    """A model may pad, pool or repeat its sequences. Those rows belong to a sequence as a whole."""
    is_prompt = grid.length > 1 and grid.key_length in (0, grid.length)
    if not (is_prompt and floating and len(shape) == 3 and 1 < prod(shape[:2]) <= _DUMP_ROW_LIMIT):
        return None
    if shape[::2] == (grid.batch, grid.length):  # channels first, as for a convolution
        return RowSplit(grid.batch * grid.length, TOKENS, order="heads_first")
    if grid.batch not in shape[:2]:
        return None
    axis = Axis("inner", shape[1]) if shape[0] == grid.batch else Axis("inner_transposed", shape[0])
    return RowSplit(prod(shape[:2]), encoder_axis=axis, maybe_gathered=True)


def _by_tokens(
    shape: tuple[int, ...], floating: bool, grid: Grid, heads: frozenset[int]
) -> RowSplit | None:
    batch, length = grid.batch, grid.length
    count = batch * length
    if not shape:
        return None
    if len(shape) == 4 and shape[0] in (1, batch) and shape[2] == length:
        return _by_heads(shape, grid, heads)
    # A float [batch, length] is as likely a pooled row that happens to be that wide.
    leading = shape[:2] if len(shape) > 2 or not floating else ()
    if leading in ((batch, length), (1, count)):
        return RowSplit(count, TOKENS)
    if leading == (1, length):
        return RowSplit(length, BROADCAST)
    if leading == (length, batch) and batch > 1:
        return RowSplit(count, Axis("transposed"))
    if not floating and length > 1 and shape in ((length, length), (length, grid.key_length)):
        return None  # one index for each pair of positions
    if shape[0] == count:
        return RowSplit(count, TOKENS, maybe_gathered=count > 1)
    if len(shape) == 3 and shape[:2] == (batch, grid.kept_logits):
        return RowSplit(
            batch * grid.kept_logits, Axis("tail", grid.kept_logits), maybe_gathered=True
        )
    if len(shape) == 2 and shape[1] in heads and shape[0] and shape[0] % count == 0:
        return RowSplit(count, TOKENS, maybe_gathered=True, maybe_routed=True)
    if len(shape) <= 2 and shape[0] == length != batch and length > 1:
        return RowSplit(length, BROADCAST, maybe_gathered=True)
    if shape == grid.last_logits:
        return RowSplit(shape[0], Axis("last"))
    if len(shape) == 2 and shape[0] == batch and grid.pooled:
        return RowSplit(batch, POOLED, maybe_gathered=True)
    return None


def _by_heads(shape: tuple[int, ...], grid: Grid, heads: frozenset[int]) -> RowSplit:
    """[batch, heads, length, X]: a token's heads, unless X counts keys."""
    rows = shape[0] * grid.length
    axis = TOKENS if shape[0] == grid.batch else BROADCAST
    counts_keys = shape[3] in (grid.length, grid.key_length, grid.encoder_length)
    if not (shape[3] in heads or (not counts_keys and (shape[1] == 1 or not heads))):
        return RowSplit(rows, order="skip")
    if shape[1] == grid.length > 1:  # as many heads as tokens
        return RowSplit(rows, axis, order="by_stride", maybe_scores=counts_keys)
    order: Order = "heads_first" if grid.length > 1 and shape[1] > 1 else "as_is"
    return RowSplit(rows, axis, order=order, maybe_scores=counts_keys)


def _bounded_rows(shape: tuple[int, ...], limit: int) -> int:
    """Rows along the last dimension, or along as many last ones as keep their number in bounds."""
    for dimensions in range(len(shape) - 1, 0, -1):
        if (rows := prod(shape[:dimensions])) <= limit:
            return rows
    return 1
