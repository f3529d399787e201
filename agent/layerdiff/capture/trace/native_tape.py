"""The tape with its walk in C. It hands whatever is not plain back to Python."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from torch import Tensor

from layerdiff.capture.model.module_info import POSITIONS, is_ignored
from layerdiff.capture.state import context
from layerdiff.capture.state.threads import thread
from layerdiff.capture.trace import tape
from layerdiff.capture.trace.tape import Chunk, Tape
from layerdiff.capture.trace.views import TensorView, TensorViews
from layerdiff.capture.trace.whole import Keeper
from layerdiff.kernels.choice import uses_native
from layerdiff.kernels.cpu import native
from layerdiff_core.interrupts import pass_on_interrupt

if TYPE_CHECKING or native.extension is None:

    class Walker:
        """Stands in for the type in kernels/cpu/csrc/walker.c, which has `enter` and `exit`."""

else:
    Walker = native.extension.Walker

_LONGEST_TUPLE = 8


def new_tape(views: TensorViews, keeper: Keeper, hand_over: Callable[[Chunk], None]) -> Tape:
    kind = NativeTape if uses_native() and not keeper.watching else Tape
    return kind(views, keeper, hand_over)


class NativeTape(Walker, Tape):
    def __init__(
        self, views: TensorViews, keeper: Keeper, hand_over: Callable[[Chunk], None]
    ) -> None:
        Tape.__init__(self, views, keeper, hand_over)
        self._begin_chunk()
        self._current_context = context.current.get
        self._is_ignored, self._item_slots = is_ignored, _item_slots
        self._chunk_rows = tape.CHUNK_ROWS

    def seal(self) -> None:
        super().seal()
        self._begin_chunk()

    def _begin_chunk(self) -> None:
        self._results = self._batch.results
        self._firsts: dict[tuple[int, ...], int] = {}  # kernels/cpu/csrc/repeats.c fills it

    # C calls the rest.

    _enter_other = Tape.enter
    _exit_other = Tape.exit

    def _read_other(
        self, slot: str, value: Any, depth: int, returned: int, error: Exception | None
    ) -> None:
        if error is not None:  # if it is the agent's own, reading again counts the loss
            pass_on_interrupt(error)
        self._special, self._returned = None, 0 if returned else -1
        thread.busy = True
        self._read(slot, value, depth)
        thread.busy = False

    def _plain_view(self, tensor: Tensor) -> tuple[TensorView, int]:
        """The tensor's view, and its width if it needs no more than a summary, or else 0."""
        found = self.views[tensor.shape, tensor.dtype]
        return found, found.width * found.is_plain


@lru_cache(maxsize=1 << 10)
def _item_slots(slot: str) -> tuple[str | None, ...]:
    """The slots of a tuple's items, with None for those that are ignored."""
    slots = (f"{slot}.{key}" if slot else key for key in POSITIONS[:_LONGEST_TUPLE])
    return tuple(None if is_ignored(inner) else inner for inner in slots)
