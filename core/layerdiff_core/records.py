"""What the agent records of one forward pass. docs/format.md describes the bytes."""

from dataclasses import dataclass, field
from enum import IntFlag
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.rows import BUCKETS, TOP, Rows
from layerdiff_core.schedule import Schedule

ContextValue = str | int | float | bool | None
UNMAPPED = -1


class Segment(NamedTuple):
    """A run of adjacent columns with a summary of its own, such as the q of a fused qkv."""

    width: int
    offset: int | None = None  # its first column in the unsharded row, where the agent knows it


class TensorSpec(NamedTuple):
    """One distinct tensor of a pass. Slots that saw equal rows share it: those are the edges."""

    dtype: str  # torch's name without the prefix: "bfloat16", "int64"
    shape: tuple[int, ...]
    rows: int  # rows stored, per segment
    segments: tuple[Segment, ...]
    axis: int = UNMAPPED  # which of the pass's axes leads from tokens to these rows
    logits: bool = False  # `Pass.top` has one entry for each of its rows
    placement: Literal["", "replica", "shard", "partial"] = ""  # across ranks, if known
    statistics_only: bool = False  # imported norm, min and max; buckets spread the mean evenly

    @property
    def width(self) -> int:
        return sum(segment.width for segment in self.segments)


class Call(NamedTuple):
    """One call of a module or operator, or one dumped value.

    A slot is the path to a tensor among the arguments or results: "0", "hidden_states",
    "position_embeddings.1", "logits". A bare result is "0". The first output is the main one.
    """

    module: str  # path from the root's named_modules(), "" for the root itself; or a dump's name
    cls: str
    parent: int  # index of the enclosing call, or -1
    inputs: tuple[tuple[str, int], ...]  # (slot, tensor index), as they were before the call
    outputs: tuple[tuple[str, int], ...]
    kind: Literal["module", "operator", "dump", "backward"] = "module"
    context: tuple[tuple[str, ContextValue], ...] = ()  # sorted; laid over the pass's context


@dataclass(frozen=True, eq=False)
class Layout:
    """The calls of a pass in order of entry, and its tensors. Passes that repeat it share it."""

    calls: tuple[Call, ...]
    tensors: tuple[TensorSpec, ...]

    @cached_property
    def row_starts(self) -> NDArray[np.int64]:
        """Where each tensor starts in `Pass.rows`, then the total. Segments follow one another."""
        sizes = (tensor.rows * len(tensor.segments) for tensor in self.tensors)
        return np.cumsum([0, *sizes], dtype=np.int64)

    @cached_property
    def top_starts(self) -> NDArray[np.int64]:
        """Where each tensor starts in `Pass.top`, then the total."""
        return np.cumsum([0, *(t.rows * t.logits for t in self.tensors)], dtype=np.int64)

    @cached_property
    def rows_on_axis(self) -> NDArray[np.int64]:
        """For each axis up to the last one used, the fewest rows of any tensor on it."""
        fewest = np.full(max((t.axis for t in self.tensors), default=-1) + 1, np.iinfo("i8").max)
        for tensor in self.tensors:
            if tensor.axis != UNMAPPED:
                fewest[tensor.axis] = min(fewest[tensor.axis], tensor.rows)
        return fewest


class TokenFlag(IntFlag):
    PADDING = 1
    DECODE = 2  # fed alone, after a cached prefix
    THINNED = 4  # left out by the budget; its rows are stored only if they hold NaN or Inf
    BIDIRECTIONAL = 8  # its rows depend on later tokens too
    ANONYMOUS = 16  # no token id: named by its place in the sample or the step
    HASHED = 32  # its names and its id are keyed hashes; see `layerdiff_core.format.privacy`
    GREEDY = 64  # its request is known to be decoded greedily
    SAMPLED = 128  # its request is known to be decoded in another way, as by sampling or beams


TOKEN = np.dtype(
    [
        ("name", "<u8"),  # equal names are comparable; see `layerdiff_core.naming`
        ("previous", "<u8"),  # the name of the token before it, or 0
        ("id", "<i4"),  # -1 if anonymous
        ("position", "<i4"),  # in its own sequence, padding not counted
        ("sequence", "<u4"),  # which of the pass's sequences, counted from 0
        ("flags", "<u4"),
    ]
)


@dataclass(eq=False)
class Pass:
    """One top-level call of a model, or the bare dumps of one step."""

    root: str  # the root model's class, or "" for bare dumps
    step: int  # counted from 0 in its process, recorded or not
    layout: Layout
    tokens: Rows  # TOKEN
    axes: NDArray[np.int32]  # [axes, tokens]: each token's row in a tensor, or -1 for none
    rows: Rows  # ROW
    top: Rows = field(default_factory=lambda: np.zeros(0, TOP))
    context: dict[str, ContextValue] = field(default_factory=dict)
    requests: tuple[str, ...] = ()  # the engine's id for each sequence, if any
    # [sequences, BUCKETS] or empty: a sketch of the float input behind each sequence, such as an
    # image. A cast would change a hash of it, so rows match only where these are close.
    conditions: NDArray[np.float32] = field(
        default_factory=lambda: np.zeros((0, BUCKETS), np.float32)
    )
    # safetensors or empty. Keys are tensor indices; each is [stored rows, width] in its own dtype.
    whole: bytes = b""
    time: float | None = None  # Unix time, on its process's clock; None if it was not recorded
    schedule: Schedule | None = None  # None where the engine said nothing of the batch
    # [tokens] or empty: log p of each token given those before it, in nats. NaN where unknown.
    logprobs: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))

    def rows_of(self, tensor: int) -> Rows:
        """A tensor's summaries, as [segments, rows]."""
        spec, starts = self.layout.tensors[tensor], self.layout.row_starts
        return self.rows[starts[tensor] : starts[tensor + 1]].reshape(len(spec.segments), spec.rows)

    def top_of(self, tensor: int) -> Rows:
        starts = self.layout.top_starts
        return self.top[starts[tensor] : starts[tensor + 1]]
