"""The sizes of one pass's input. It needs no torch."""

from typing import NamedTuple


class Grid(NamedTuple):
    """The sizes by which tensors are cut into rows. A flat batch of N tokens is Grid(1, N)."""

    batch: int
    length: int  # 0 for a model with no tokens
    encoder_length: int = 0
    key_length: int = 0  # cached and new tokens together, if known
    samples: bool = False  # each batch item has a float input, such as an image
    patches: int = 0  # the rows of a float input that holds all images' patches in one list
    pooled: bool = False  # a [batch, width] tensor describes whole sequences
    kept_logits: int = 0  # the caller asked for the logits of this many last tokens
    last_logits: tuple[int, ...] = ()  # the shape with a row for each sequence's last token
