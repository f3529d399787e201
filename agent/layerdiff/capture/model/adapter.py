"""What the agent must learn from whatever calls a model: which rows belong to which tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import Module

from layerdiff.capture.model.grid import Grid as Grid
from layerdiff.kernels.streams import Download, current_stream
from layerdiff.kernels.tensors import isolated, plain
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TOKEN, ContextValue, TokenFlag
from layerdiff_core.rows import BUCKETS, Rows
from layerdiff_core.schedule import Schedule

if TYPE_CHECKING:
    from layerdiff.capture.model.models import Model

Keep = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Tokens:
    """A pass's tokens: batch x length of them in row-major order, then the encoder's likewise."""

    table: Rows  # TOKEN
    requests: tuple[str, ...] = ()  # one for each sequence, or none
    conditions: NDArray[np.float32] = field(
        default_factory=lambda: np.zeros((0, BUCKETS), np.float32)
    )
    context: dict[str, ContextValue] = field(default_factory=dict)
    schedule: Schedule | None = None
    sampled: NDArray[np.bool_] | None = None  # by sequence, unless all are recorded

    def wanted(self, table: Rows) -> NDArray[np.bool_]:
        """Which of these tokens belong to a sampled request, and are not padding."""
        real: NDArray[np.bool_] = table["flags"] & TokenFlag.PADDING == 0
        return real if self.sampled is None else real & self.sampled[table["sequence"]]


class Feed(ABC):
    """What one pass was fed. Building it must be quick, and must not wait for the device."""

    grid: Grid
    is_idle = False  # it is known that none of its requests is sampled
    logits_follow = False  # they come from a call of their own, after the pass
    decoding = 0  # `TokenFlag.GREEDY` or `SAMPLED`, where one of them holds for all its tokens
    # For log-probabilities: how many causal sequences it holds, and until it ends, their ids.
    sequences = 0
    ids: torch.Tensor | None = None
    scored: list[int] | None = None  # the sequences that get logits, in order, unless all do
    _tokens: Tokens | None = None

    def finish(self, output: object) -> None:  # noqa: B027
        """Called on the model's thread when the pass ends, with None if it raised."""

    @abstractmethod
    def resolve(self) -> Tokens:
        """Called once, in order, for unrecorded passes too. It may wait for the device."""

    @property
    def tokens(self) -> Tokens:
        if self._tokens is None:
            self._tokens = tokens = self.resolve()
            if self.decoding:
                flags = tokens.table["flags"]
                flags[flags & ~np.uint32(TokenFlag.DECODE) == 0] |= np.uint32(self.decoding)
        return self._tokens

    def resolve_if_free(self) -> None:
        """Resolve now if that needs no wait for a device, so that rows can be chosen by name."""
        if not HostCopy.saw_device and not self.is_idle:
            self._tokens = self.tokens

    def preview(self) -> Tokens:
        """The tokens as far as they are known without waiting. Rows are chosen by it."""
        return self._tokens if self._tokens and not HostCopy.saw_device else self.guess()

    def guess(self) -> Tokens:
        batch, length = self.grid.batch, self.grid.length
        starts = np.full(batch, max(self.grid.key_length - length, 0))
        return Tokens(tokens_by_position(starts, np.full(batch, length), batch * length))


class TopCall(NamedTuple):
    """A call of one of a model's modules that no other call encloses."""

    model: "Model"
    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def is_root(self) -> bool:
        return self.module is self.model.root


class CapturedCall(NamedTuple):
    """A top-level call that was captured in a CUDA graph. Each replay makes a pass of it."""

    # Called before a replay. Only `Feed.finish` may read the graph's tensors.
    feed: Callable[[], Feed | None]
    is_rehearsal: bool = False  # its input is an engine's warm-up, so one more replay does no harm


class Continuation(NamedTuple):
    """Returned in place of a feed: this call belongs to the model's previous pass on this thread.

    With `same_rows`, tensors are cut by that pass's grid. Without, as for a separate logits call,
    input rows are looked up by hash among the rows of that pass's last outputs.
    """

    same_rows: bool = False


class Adapter(ABC):
    """One way of calling models. One that raises is replaced by the default, with a warning."""

    name: str
    replays_are_work = True  # an engine also replays graphs to warm up, and knows when it serves

    @abstractmethod
    def claims(self, module: Module) -> bool:
        """Whether this module, called at top level for the first time, is the engine's."""

    def root_of(self, module: Module) -> Module | None:
        """The model from which paths are counted, or None to ignore this call."""
        return module

    def records(self, module: Module) -> bool:
        """False for a module whose result holds only part of what it computed."""
        return True

    @abstractmethod
    def feed(self, call: TopCall) -> Feed | Continuation | None:
        """Read a top-level call. None skips it, as for warm-up, and counts no step."""

    def capture(self, call: TopCall, keep: Keep) -> CapturedCall | Continuation | None:
        """Read a top-level call that is being captured. None if its replays begin no pass.

        `keep` returns a tensor that, after each replay, holds what its argument held at this point.
        """
        return None


# Asked in order about a module that is called at top level and is part of no known model.
# `layerdiff.recorder.install` fills the list, and puts the default adapter, which claims all, last.
adapters: list[Adapter] = []


class HostCopy:
    """A small tensor's values as they are now, copied without waiting for the device."""

    saw_device = False  # some input of this process was not on the CPU

    @isolated
    def __init__(self, tensor: torch.Tensor) -> None:
        self._is_cpu = tensor.is_cpu
        HostCopy.saw_device |= not tensor.is_cpu
        values, stream = plain(tensor), current_stream(tensor.device)
        dtype = torch.float32 if values.is_floating_point() else values.dtype
        self._download = Download(values.to(dtype, copy=stream is None), stream)

    def peek(self) -> Any:
        """The values as Python numbers if they need no wait, else None."""
        return self.numpy().tolist() if self._is_cpu else None

    def numpy(self) -> NDArray[Any]:
        """May wait, so call it from `Feed.resolve`."""
        return self._download.result()


def causal_tokens(
    ids: list[int], sequence: int, start: int = 0, previous: int = 0, seed: int | None = None
) -> Rows:
    """Tokens from position `start` on. `previous` names the token before them, if there is one."""
    table = np.zeros(len(ids), TOKEN)
    if not ids:
        return table
    names = chain_names(previous or (seed_name() if seed is None else seed), ids)
    table["name"], table["previous"] = names, [previous, *names[:-1]]
    table["id"], table["sequence"] = np.array(ids).astype(np.int32), sequence
    table["position"] = np.arange(start, start + len(ids))
    if start and len(ids) == 1:
        table["flags"] = TokenFlag.DECODE
    return table


def padding_tokens(count: int) -> Rows:
    table = np.zeros(count, TOKEN)
    table["flags"] = TokenFlag.PADDING
    return table


def tokens_by_position(starts: NDArray[Any], lengths: NDArray[Any], rows: int) -> Rows:
    """Stand-ins for packed tokens whose ids are not known yet. Rows beyond them are padding."""
    table = padding_tokens(rows)
    real = table[: lengths.sum()]
    real["sequence"], real["flags"] = np.repeat(np.arange(len(lengths)), lengths), 0
    real["position"] = np.arange(len(real)) + np.repeat(
        starts - lengths.cumsum() + lengths, lengths
    )
    # Multiples of the golden ratio spread evenly, so the lowest names cover the whole sequence.
    real["name"] = real["position"].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return table
