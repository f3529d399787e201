"""One pass on its way from the model's thread to the background thread."""

from typing import Any, NamedTuple

from layerdiff.capture.assemble.assembly import PendingPass
from layerdiff.capture.model.adapter import Continuation, Feed
from layerdiff.capture.model.models import Model
from layerdiff.capture.model.module_info import UNRECORDED, ModuleInfo
from layerdiff.capture.state import context, control
from layerdiff.capture.state.switches import switches
from layerdiff.capture.stream import writer
from layerdiff.capture.trace.native_tape import new_tape
from layerdiff.capture.trace.tape import Chunk, Tape
from layerdiff.capture.trace.views import TensorViews
from layerdiff.capture.trace.whole import Keeper
from layerdiff_core.records import ContextValue


class Origin(NamedTuple):
    """A forward pass, to whose tokens later calls can belong."""

    model: Model
    feed: Feed
    step: int
    salt: int


class Recording:
    """With a step in place of an origin, it holds calls made outside any model."""

    def __init__(
        self, origin: Origin | int, continuation: Continuation | None = None, stray: bool = False
    ) -> None:
        choice = control.current()
        self.writer = writer.current()
        keeper = Keeper(self.writer.allowance, choice.full_on_nan)
        if isinstance(origin, int):
            views = TensorViews(None)
            self._pending = PendingPass("", origin, None, switches.salt, choice.context, stray=True)
        else:
            views = TensorViews(origin.feed.grid, origin.model.head_sizes)
            values = context.laid_over(choice.context, context.current.get())
            self._pending = PendingPass(
                origin.model.name,
                origin.step,
                origin.feed,
                origin.salt,
                values,
                stray,
                continuation,
            )
        self._pending.initial_context = choice.context
        if choice.filter is None:
            self.tape = new_tape(views, keeper, self._hand_over)
        else:
            self.tape = _FilteredTape(views, keeper, self._hand_over)
            self.tape.step = self._pending.step
        if isinstance(origin, int):
            self.tape.context = ()
        else:
            self.tape.model, self.tape.infos = origin.model, origin.model.infos.by_id

    def close(self, error: BaseException | None = None) -> None:
        if self.tape.interrupted:
            self.writer.abandon(self._pending)
            del self.tape
            return
        self.tape.seal()
        if error is not None:
            self._pending.context = self._pending.context | {"raised": type(error).__name__}
        self.writer.add_pass(self._pending, self.tape.keeper, self.tape.lost)
        del self.tape  # it refers back to this object, and may hold large copies

    def _hand_over(self, chunk: Chunk) -> None:
        self.writer.add_chunk(self._pending, chunk)


def passes_filter(name: str, cls: str, step: int, tags: context.Context) -> bool:
    choice = control.current()
    if choice.filter is None:
        return True
    known: dict[str, ContextValue] = {"name": name, "cls": cls, "step": step}
    known["rank"] = writer.current().rank
    return choice.filter.matches(known | context.laid_over(choice.context, tags))


class _FilteredTape(Tape):
    """The context can change within a pass, so the filter is asked at each call."""

    step = 0

    def enter(
        self, info: ModuleInfo, args: Any, kwargs: Any, tags: context.Context | None = None
    ) -> None:
        now = context.current.get() if tags is None else tags
        if passes_filter(info.path, info.cls, self.step, now):
            super().enter(info, args, kwargs, tags)
        else:
            self.stack.append(UNRECORDED)

    def exit(self, output: Any) -> None:
        if self.stack[-1] is UNRECORDED:
            self.stack.pop()
        else:
            super().exit(output)
