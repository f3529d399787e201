"""One pass on its way from the model's thread to the background thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

from layerdiff.capture.assemble.assembly import PendingPass
from layerdiff.capture.hooks.wanted import passes_filter
from layerdiff.capture.model.adapter import Continuation, Feed, HostCopy
from layerdiff.capture.model.models import Model
from layerdiff.capture.model.module_info import UNRECORDED, ModuleInfo
from layerdiff.capture.state import context, control
from layerdiff.capture.state.run_state import current_run
from layerdiff.capture.stream import writer
from layerdiff.capture.trace.boundaries import BoundaryTape
from layerdiff.capture.trace.native_tape import new_tape
from layerdiff.capture.trace.next_tokens import read_next_tokens
from layerdiff.capture.trace.row_choice import FEWEST_TOKENS, RowChoice
from layerdiff.capture.trace.tape import Chunk, Tape
from layerdiff.capture.trace.views import TensorViews
from layerdiff.capture.trace.whole import Keeper
from layerdiff_core.rows import ROW


class Origin(NamedTuple):
    """A forward pass, to whose tokens later calls can belong."""

    model: Model
    feed: Feed
    step: int
    salt: int
    choice: RowChoice | None = None


def choose_rows(model: Model, feed: Feed, always: bool = False) -> RowChoice | None:
    """Choose the rows to read. None means all: each is wanted, and the queue has room."""
    rules, tokens = control.current(), feed.grid.batch * feed.grid.length
    budget = most = rules.pass_tokens or tokens
    if rules.pass_tokens and tokens > FEWEST_TOKENS:
        # Estimate the tokens that fit the queue, at two tensors a module. A device outruns the
        # writer, so its pass takes a third of the room. On a CPU half the tensors are repeats.
        fit = writer.current().room // (2 * max(model.recorded_modules, 1) * ROW.itemsize)
        shares = (1 / 3, 1 / 3) if HostCopy.saw_device else (1, 2)
        budget, most = (min(budget, max(int(fit * share), FEWEST_TOKENS)) for share in shares)
    if not (always or (tokens and (tokens > most or rules.sample < 1))):
        return None
    preview = feed.preview()
    if not always and tokens <= most and (preview.sampled is None or preview.sampled.all()):
        return None
    return RowChoice(preview, feed.grid, budget)


class Recording:
    """One pass's tape. If `origin` is a step, it records calls outside any model instead."""

    def __init__(
        self,
        origin: Origin | int,
        continuation: Continuation | None = None,
        stray: bool = False,
        feed: Feed | None = None,
    ) -> None:
        run = current_run()
        rules, self.writer = control.current(run), writer.current(run)
        keeper = Keeper(self.writer.allowance, rules.full_on_nan)
        if isinstance(origin, int):
            views = TensorViews(feed.grid if feed else None)
            self.pending = PendingPass("", origin, feed, run.salt, rules.context, stray=True)
        else:
            views = TensorViews(origin.feed.grid, origin.model.head_sizes)
            values = context.laid_over(rules.context, context.current.get())
            self.pending = PendingPass(
                origin.model.name,
                origin.step,
                origin.feed,
                origin.salt,
                values,
                stray,
                continuation,
            )
        self.pending.initial_context = rules.context
        self.pending.budget, self.pending.one_in = rules.pass_tokens, rules.one_in
        choice = self.pending.choice = None if isinstance(origin, int) else origin.choice
        self.tape: Tape
        if BoundaryTape.visitor is not None and not isinstance(origin, int):
            self.tape = BoundaryTape(views, keeper, self._hand_over, origin.feed)
        elif rules.filter is not None:
            self.tape = _FilteredTape(views, keeper, self._hand_over, self.pending.step)
        else:
            self.tape = (new_tape if choice is None else Tape)(views, keeper, self._hand_over)
        if choice is not None:
            self.tape.choose(choice)
        if isinstance(origin, int):
            self.tape.context = ()
        else:
            self.tape.model, self.tape.infos = origin.model, origin.model.infos.by_id
            self.tape.continues = continuation is not None

    def note_output(self, output: object) -> None:
        """Take the next tokens' log-probabilities from what the pass returned."""
        pending = self.pending
        if pending.feed is not None and pending.continuation != Continuation(same_rows=True):
            is_head = pending.continuation is not None
            found = read_next_tokens(self.tape.model, pending.feed, output, is_head=is_head)
            pending.next_tokens = None if is_head else found

    def close(self, error: BaseException | None = None) -> None:
        if self.tape.interrupted:
            self.tape.start_spliced()  # frees the stage for other threads
            self.writer.abandon(self.pending)
            del self.tape
            return
        self.tape.seal()
        if error is not None:
            self.pending.context = self.pending.context | {"raised": type(error).__name__}
        self.writer.add_pass(self.pending, self.tape.keeper, self.tape.lost)
        del self.tape  # it refers back to this object, and may hold large copies

    def _hand_over(self, chunk: Chunk) -> None:
        self.writer.add_chunk(self.pending, chunk)


class _FilteredTape(Tape):
    """A tape that applies LAYERDIFF_FILTER to each call, since tags change within a pass."""

    def __init__(
        self, views: TensorViews, keeper: Keeper, hand_over: Callable[[Chunk], None], step: int
    ) -> None:
        super().__init__(views, keeper, hand_over)
        self.step = step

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
