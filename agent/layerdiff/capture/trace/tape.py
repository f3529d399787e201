"""A flat log of one pass's calls and tensors. This is the hot path, so it defers what it can.

The log holds, in order of time:

    ModuleInfo    a call begins
    Context       that call's context, where it is not the pass's
    RETURN        the innermost call ends; the tensors that follow are its outputs
    slot, view    a tensor; its summaries are the batch's next rows
    int           that tensor took no rows: it repeats the one that starts at this row of the batch
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

from torch import Tensor
from torch.nn import Parameter

from layerdiff.capture.model import parallel
from layerdiff.capture.model.inspection import mapping_of, peek
from layerdiff.capture.model.module_info import POSITIONS, ModuleInfo, is_ignored
from layerdiff.capture.state import context
from layerdiff.capture.state.threads import thread
from layerdiff.capture.trace.row_choice import RowChoice
from layerdiff.capture.trace.views import TensorView, TensorViews
from layerdiff.capture.trace.whole import Keeper, reason_to_keep
from layerdiff.kernels import Batch, UnreadableTensor
from layerdiff.kernels.float8 import codes_and_scale, scaled
from layerdiff.kernels.summaries import Summaries
from layerdiff.kernels.tensors import picked_rows
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once

RETURN = None
CHUNK_ROWS = 250_000  # 50 MB of summaries; a longer pass is handed over in pieces

_DEEPEST = 4
_MOST_FIELDS = 40  # a dataclass with more is an engine's bookkeeping
_LEAVES = frozenset({type(None), bool, int, float, str})


class Chunk(NamedTuple):
    """What was called, and apart from it the summaries. Every replay of a graph shares one log."""

    log: Sequence[Any]
    summaries: Summaries


class Tape:
    def __init__(
        self, views: TensorViews, keeper: Keeper, hand_over: Callable[[Chunk], None]
    ) -> None:
        self.model: Any = None  # the Model, where there is one
        self.infos: dict[int, ModuleInfo] = {}  # the model's, by id() of module
        self.stack: list[ModuleInfo] = []
        self.context = context.current.get()
        self.keeper = keeper
        self.lost = 0
        self.interrupted = False
        self.views = views
        self.choice: RowChoice | None = None  # without one, every row is read
        self.continues = False  # its call belongs to an earlier pass
        self.in_compiled_code = False
        self._careful = keeper.watching  # every tensor needs more than a summary
        self._hand_over = hand_over
        self._log: list[Any] = []
        self._handed_over = 0  # entries of the log
        self._spliced: list[tuple[Chunk, Callable[[], None]]] = []
        self._batch = Batch()
        self._special: ModuleInfo | None = None  # the module whose tensors need more than a summary
        self._returned = -1  # where the outputs being read begin in the log

    def choose(self, choice: RowChoice) -> None:
        self.choice, self._careful = choice, True

    def enter(
        self, info: ModuleInfo, args: Any, kwargs: Any, tags: context.Context | None = None
    ) -> None:
        """Begin a call, and summarize its inputs before it can overwrite them."""
        self.stack.append(info)
        self._log.append(info)
        if tags is None:
            tags = context.current.get()
        if tags is not self.context:
            self._log.append(tags)
        self._special = info if info.whole or self._careful else None
        self._returned = -1
        thread.busy = True
        if self.keeper.watching:
            self.keeper.begin_call()
        for slot, value in zip(info.slots, args, strict=False):
            if slot and type(value) not in _LEAVES:
                self._read(slot, value, 0)
        for slot, value in kwargs.items():
            if type(value) not in _LEAVES and not is_ignored(slot):
                self._read(slot, value, 0)
        thread.busy = False

    def exit(self, output: Any) -> None:
        info = self.stack.pop()
        self._log.append(RETURN)
        self._special = None if info.is_plain and not self._careful else info
        self._returned = len(self._log)
        thread.busy = True
        if isinstance(output, (tuple, list, dict)):
            self._read("", output, 0)
        else:
            self._read("0", output, 0)
        if self.keeper.watching:
            self.keeper.end_call()
        thread.busy = False

    def around(self, info: ModuleInfo, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        running = False
        try:
            self.enter(info, args, kwargs)
            running = True
            output = call(*args, **kwargs)
            running = False
            self.exit(output)
        except BaseException:
            self.unwind(running)
            raise
        return output

    def unwind(self, from_call: bool) -> None:
        """End the innermost call after an exception, which came from it or from the agent."""
        before = self.interrupted
        self.interrupt()
        if from_call:
            self.exit(None)
            self.interrupted = before

    def interrupt(self) -> None:
        """Mark the log unreadable: the host's exception came halfway through an entry."""
        self.interrupted, thread.busy = True, False

    def seal(self) -> None:
        """Hand over what has been read so far."""
        for chunk in self.start_spliced():
            self._hand_over(chunk)
        if self._log:
            self._batch.seal()
            self._hand_over(Chunk(self._log, self._batch))
            self._handed_over += len(self._log)
            self._returned = -1 if self._returned < 0 else 1 << 62
            self._batch, self._log = Batch(), []

    @property
    def length(self) -> int:
        """Of the log, with what has been handed over."""
        return self._handed_over + len(self._log)

    def splice(self, chunk: Chunk, start: Callable[[], None]) -> None:
        """Add calls that ran in a graph. `start` begins their summaries, at the next seal.

        The delay lets the pieces of one pass share a launch and a download.
        """
        if self._log:
            self.seal()
        self._spliced.append((chunk, start))
        self._handed_over += len(chunk.log)

    def start_spliced(self) -> list[Chunk]:
        spliced, self._spliced = self._spliced, []
        for _, start in spliced:
            start()
        return [chunk for chunk, _ in spliced]

    def _read(self, slot: str, value: Any, depth: int) -> None:
        try:
            if type(value) is Tensor:
                found = self.views[value.shape, value.dtype]
                if found.is_plain and self._special is None:
                    batch, width = self._batch, found.width
                    if found.split.rows > 1 and (first := batch.find_repeat(value, width)) >= 0:
                        self._log += slot, found, first
                        return
                    first = batch.add(value, width)
                    self._log += slot, found
                else:
                    first = self._read_special(slot, value, found, None)
                if first > CHUNK_ROWS:
                    self.seal()
            elif isinstance(value, Tensor):
                if not isinstance(value, Parameter) or self._returned >= 0:
                    value, sharding = parallel.unwrap(value)
                    self._read_special(slot, value, self.views[value.shape, value.dtype], sharding)
            elif depth < _DEEPEST and _may_hold_tensors(cast(Any, type(value))):
                items = items_of(value)
                if not self._is_dump() and (pair := codes_and_scale(item for _, item in items)):
                    self._read_scaled(slot or "0", *pair)
                    return
                for key, item in items:
                    inner = f"{slot}.{key}" if slot else key
                    if type(item) not in _LEAVES and (self._is_dump() or not is_ignored(inner)):
                        self._read(inner, item, depth + 1)
        except Exception as error:
            pass_on_interrupt(error)
            self.lost += 1
            kind = "cannot be read" if isinstance(error, UnreadableTensor) else "was not summarized"
            warn_once(kind, f"A {type(value).__name__} {kind}, and is counted as lost: {error}")

    def _read_scaled(self, slot: str, codes: Tensor, scale: Tensor) -> None:
        """Read codes × scale. The codes' dtype is recorded, since it gives the rounding."""
        self._read_special(slot, scaled(codes, scale), self.views[codes.shape, codes.dtype], None)

    def _is_dump(self) -> bool:
        return self._special is not None and self._special.kind == "dump"

    def _read_special(
        self, slot: str, tensor: Tensor, found: TensorView, sharding: parallel.Sharding | None
    ) -> int:
        info, is_output = self._special, self._returned >= 0
        is_main = self._returned == len(self._log)
        strides = tensor.stride() if found.split.order == "by_stride" else ()
        if (reading := self.views.read_as(found, strides, info, is_main, sharding)) is None:
            return 0
        view, transposed = reading
        if transposed:
            tensor = tensor.detach().transpose(1, 2)
        reason = reason_to_keep(info, view, is_output) or (
            "watched" if self.keeper.watching else None
        )
        if is_output and self.keeper.watching:
            self.keeper.inspect(tensor)
        picks = None
        if self.choice is not None:
            if tensor.is_cpu and is_output:
                self.choice.add_nonfinite(tensor, view)
            view = self.choice.narrow(view, continues=self.continues)
            if view.split.subset is not None:
                if not view.split.rows:
                    return 0
                picks = self.choice.rows_on(tensor.device, view.split.subset)
        if picks is not None and not (reason or view.logits or view.sharding):
            first = self._batch.add_picked(tensor, view.width, picks)
        else:
            tensor = tensor if picks is None else picked_rows(tensor, view.width, picks)
            first = self._summarize(tensor, view)
        if reason:
            self.keeper.keep(self.length, tensor, view, reason)
        self._log += slot, view
        return first

    def _summarize(self, tensor: Tensor, view: TensorView) -> int:
        first, start = self._batch.add(tensor, view.width), 0
        for width in view.widths[1:]:
            self._batch.add_columns(tensor, view.width, start, start + width)
            start += width
        if view.logits:
            self._batch.add_logits(tensor, view.width)
        return first


@lru_cache(maxsize=1 << 10)
def _may_hold_tensors(cls: type) -> bool:
    """Caches and the like are passed to every layer, so they are ruled out once, by class."""
    fields = getattr(cls, "__dataclass_fields__", ())
    return not hasattr(cls, "get_seq_length") and len(fields) <= _MOST_FIELDS


def items_of(value: Any) -> Any:
    """The (key, item) pairs of a container, the main item first."""
    if isinstance(value, (tuple, list)):
        items = list(zip(POSITIONS, value, strict=False))
        # A loss comes first in a model's tuple.
        if len(items) > 1 and _dimensions(value[0]) == 0 and _dimensions(value[1]) > 0:
            items[:2] = items[1], items[0]
        return items
    mapping = mapping_of(value)
    if mapping is None:
        mapping = mapping_of(peek(value, "tensors"))  # what pipeline stages pass on
    if mapping is None:
        fields = getattr(type(value), "__dataclass_fields__", ())
        mapping = {name: peek(value, name) for name in fields}
    items = [(str(key)[:100], item) for key, item in mapping.items()]
    return sorted(items, key=lambda item: (item[0] != "logits", item[0].endswith("loss")))


def _dimensions(value: Any) -> int:
    return value.ndim if isinstance(value, Tensor) else -1


def main_tensor(output: object) -> Tensor | None:
    """A model's main result, if it is rows of floats."""
    found = [output] if isinstance(output, Tensor) else [item for _, item in items_of(output)]
    for item in found:
        if isinstance(item, Tensor) and item.ndim > 1 and item.numel():
            return item if item.is_floating_point() and item.element_size() > 1 else None
    return None
