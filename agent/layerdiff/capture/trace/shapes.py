"""Cuts a tensor into rows and says whose they may be, by its shape alone. It needs no torch."""

from math import prod
from typing import TYPE_CHECKING, Literal, NamedTuple

from layerdiff.capture.model.grid import Grid

if TYPE_CHECKING:
    from layerdiff.capture.model.parallel import Stripe


class Axis(NamedTuple):
    """A rule that leads from tokens to rows. `tokens.TokenTable` applies it."""

    kind: Literal[
        "tokens", "broadcast", "transposed", "pooled", "tail", "last", "stripe", "encoder",
        "samples", "dump", "statistics", "found", "inner", "inner_transposed", "patches",
    ]  # fmt: skip
    size: int = 0
    stripe: "Stripe | None" = None  # its shape is that of the rows, and `size` is its length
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


def unmapped(shape: tuple[int, ...], grid: Grid) -> RowSplit:
    tokens = grid.batch * max(grid.length + grid.encoder_length, 1)
    limit = max(_FEWEST_ROW_LIMIT, _ROWS_PER_TOKEN * tokens)
    if not grid.length and len(shape) == 2:  # samples flattened with their patches
        limit = _DUMP_ROW_LIMIT
    return RowSplit(bounded_rows(shape, limit), maybe_gathered=True)


def split_rows(
    shape: tuple[int, ...], floating: bool, grid: Grid | None, heads: frozenset[int] = frozenset()
) -> RowSplit:
    """With no grid there are no tokens to cut by, and rows are named by their number."""
    if grid is None:
        rows = bounded_rows(shape)
        return RowSplit(rows, Axis("dump", rows))
    text = _by_tokens(shape, floating, grid, heads) if grid.length else None
    other = None
    if grid.encoder_length:
        encoder = grid._replace(length=grid.encoder_length, pooled=False, kept_logits=0)
        other = _by_tokens(shape, floating, encoder, heads)
        if other and other.order != "skip":
            other = other._replace(
                token_axis=None, encoder_axis=ENCODER if other.token_axis == TOKENS else None
            )
    elif len(shape) > 1 and _counts_patches(shape[0], grid):
        other = RowSplit(shape[0], encoder_axis=Axis("patches", shape[0]))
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
        return other  # in a decode step, any [batch, n, width] also fits the tokens
    if found := text or other:
        return found
    if inner := _inner(shape, floating, grid):
        return inner
    is_cache = len(shape) == 4 and grid.length and shape[0] == grid.batch and shape[3] in heads
    if is_cache or prod(shape) > _CACHE_ELEMENTS:
        return unmapped(shape, grid)._replace(order="skip")
    return unmapped(shape, grid)


def _counts_patches(rows: int, grid: Grid) -> bool:
    """A tower has a row for each patch, and then one for each square of patches that it merges."""
    return rows > 1 and rows != grid.batch and grid.patches in (rows, 4 * rows, 9 * rows, 16 * rows)


def _inner(shape: tuple[int, ...], floating: bool, grid: Grid) -> RowSplit | None:
    """Give rows to whole sequences, for a model that pads, pools or repeats them inside."""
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
    # Do not take a float [batch, length] for tokens. It may be a pooled row of that width.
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
    """Cut [batch, heads, length, X] by token. Skip it if X counts keys: it holds scores."""
    rows = shape[0] * grid.length
    axis = TOKENS if shape[0] == grid.batch else BROADCAST
    counts_keys = shape[3] in (grid.length, grid.key_length, grid.encoder_length)
    if not (shape[3] in heads or (not counts_keys and (shape[1] == 1 or not heads))):
        return RowSplit(rows, order="skip")
    if shape[1] == grid.length > 1:  # as many heads as tokens
        return RowSplit(rows, axis, order="by_stride", maybe_scores=counts_keys)
    order: Order = "heads_first" if grid.length > 1 and shape[1] > 1 else "as_is"
    return RowSplit(rows, axis, order=order, maybe_scores=counts_keys)


def bounded_rows(shape: tuple[int, ...], limit: int = _DUMP_ROW_LIMIT) -> int:
    """The number of rows. A row is the last dimension, or more if that gives too many."""
    for dimensions in range(len(shape) - 1, 0, -1):
        if (rows := prod(shape[:dimensions])) <= limit:
            return rows
    return 1
