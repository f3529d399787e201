"""Builds a `Pass` from what the model's thread handed over. Runs on the background thread."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.assemble.distinct import CACHED_ROWS, DistinctTensors, take
from layerdiff.capture.assemble.layouts import Planner
from layerdiff.capture.assemble.plan import Plan, Source
from layerdiff.capture.assemble.thinning import Thinner, is_nonfinite
from layerdiff.capture.assemble.unsampled import without_unsampled
from layerdiff.capture.model.adapter import Continuation, Feed, Tokens
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.state.weak import ByIdentity
from layerdiff.capture.trace import whole
from layerdiff.capture.trace.allowance import Allowance
from layerdiff.capture.trace.next_tokens import NextTokens
from layerdiff.capture.trace.row_choice import RowChoice
from layerdiff.capture.trace.tape import Chunk
from layerdiff.capture.trace.tokens import NONFINITE_ROWS, Places, TokenTable
from layerdiff_core.records import TOKEN, UNMAPPED, ContextValue, Layout, Pass, TokenFlag
from layerdiff_core.schedule import Schedule

_PASS_ROWS = 900_000  # so that rows with NaN and whole tensors still fit a frame
_CACHED_PLANS = 64
_JOINED_ENTRIES = 20_000  # in the logs of the stray calls that share a pass
_JOINED_ROWS = 200_000
_NO_GRID = Grid(1, 0)

_plans: dict[Any, tuple[Plan, NDArray[np.int64] | None]] = {}
_last_outputs = ByIdentity[list[Source]]()  # by feed, for the calls that continue its pass


@dataclass(eq=False)
class PendingPass:
    root: str
    step: int
    feed: Feed | None
    salt: int
    context: dict[str, ContextValue]
    stray: bool = False  # one call outside a pass; its neighbours may join it
    continuation: Continuation | None = None
    initial_context: dict[str, ContextValue] = field(default_factory=dict)
    budget: int = 0  # of tokens, or 0 for none
    one_in: int = 1
    choice: RowChoice | None = None
    replayed: bool = False  # some of its calls ran in a CUDA graph
    dropped: bool = False  # the queue had no room for a chunk
    failed: bool = False  # a chunk raised
    chunks: list[Chunk] = field(default_factory=list)  # of a stray, held until it is joined
    entries: int = 0  # in the logs of `chunks`
    rows: int = 0
    copies: dict[int, whole.Copy] = field(default_factory=dict)  # by place in the log
    assembly: "Assembly | None" = None
    next_tokens: NextTokens | None = None
    began_at: float = field(default_factory=time.time)

    def hold(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.entries, self.rows = self.entries + len(chunk.log), self.rows + chunk.summaries.rows

    def join(self, other: object) -> bool:
        """Take in a later stray call of the same step. False if it needs a pass of its own."""
        if not (isinstance(other, PendingPass) and other.stray and other.feed is self.feed):
            return False
        same = (self.step, self.salt, self.context) == (other.step, other.salt, other.context)
        if not same or self.entries > _JOINED_ENTRIES or self.rows > _JOINED_ROWS:
            return False
        self.copies |= {at + self.entries: copy for at, copy in other.copies.items()}
        for chunk in other.chunks:
            self.hold(chunk)
        return True

    def absorb(self, chunks: list[Chunk]) -> None:
        if not self.failed:
            self.failed = True
            self.assembly = self.assembly or Assembly(self)
            self.assembly.absorb(chunks, self.choice)
            self.failed = False

    def finish(self, allowance: Allowance) -> tuple[list[Pass], int]:
        if self.chunks:
            self.absorb(self.chunks)
        assembly, self.assembly = self.assembly, None
        if assembly is None or self.failed:  # with no assembly, the rules left nothing
            return [], 0
        item, refused = assembly.finish(self, allowance)
        return [] if item is None else [item], refused


class Assembly:
    def __init__(self, pending: PendingPass) -> None:
        self.contents = DistinctTensors()
        self._fed = pending.feed.tokens if pending.feed else Tokens(np.zeros(0, TOKEN))
        self._grid = pending.feed.grid if pending.feed else _NO_GRID
        self._tokens = TokenTable(self._fed.table, self._grid, pending.step)
        self._thinner = Thinner(self._tokens, pending.budget, pending.one_in, bool(pending.choice))

    def absorb(self, chunks: list[Chunk], choice: RowChoice | None) -> None:
        if choice is not None:
            self._tokens.picks = choice.picks
        self.contents.absorb(chunks, self._thinner)

    def finish(self, pending: PendingPass, allowance: Allowance) -> tuple[Pass | None, int]:
        """The pass, if a request of it is sampled, and how many tensors were not kept whole."""
        contents, tokens = self.contents, self._tokens
        contents.close()
        plan, order = self._plan(pending)
        axes = [plan.found[a.size] if a.kind == "found" else tokens.places(a) for a in plan.axes]
        axes = [tokens.widened(places) for places in axes]
        if pending.feed and not pending.continuation and not pending.stray:
            self._remember_outputs(pending.feed, plan, axes)
        item = Pass(
            root=pending.root,
            step=pending.step,
            layout=plan.layout,
            tokens=tokens.table,
            axes=np.array(axes, np.int32).reshape(len(axes), len(tokens)),
            rows=contents.rows,
            top=contents.top,
            context=pending.context | self._fed.context,
            requests=self._fed.requests,
            schedule=_replayed(self._fed.schedule) if pending.replayed else self._fed.schedule,
            conditions=self._fed.conditions,
            time=pending.began_at,
        )
        if pending.feed and pending.next_tokens:
            item.logprobs = pending.next_tokens.resolve(pending.feed, len(tokens))
        stored = {}
        if (total := int(plan.layout.row_starts[-1])) > _PASS_ROWS:
            longest = max(spec.rows for spec in plan.layout.tensors)
            self._thinner.lower_budget(longest * _PASS_ROWS // total)
        self._leave_out(item, plan, pending.choice)
        dropped = ~self._thinner.kept()
        real = item.tokens["flags"] & TokenFlag.PADDING == 0
        unwanted = bool((item.axes[:, dropped] >= 0).any()) or (
            dropped.any() and not pending.choice
        )
        if contents.held is not None or unwanted:
            stored = self._thin(item, plan)
        elif order is not None:
            item.rows = take(contents.rows, order)
        if dropped.any():
            item.tokens = item.tokens.copy()
            item.tokens["flags"][dropped & real] |= np.uint32(TokenFlag.THINNED)
        if pending.salt:
            item.tokens = _salted(item.tokens, pending.salt)
        copies = [
            (plan.tensor_at[at], c) for at, c in pending.copies.items() if at in plan.tensor_at
        ]
        sampled = self._fed.sampled
        if sampled is not None and not sampled.any():
            return None, 0
        refused = whole.pack(item, copies, stored, allowance) if copies else 0
        return item if sampled is None else without_unsampled(item, sampled), refused

    def _leave_out(self, item: Pass, plan: Plan, choice: RowChoice | None) -> None:
        """Drop the tokens that were not chosen or sampled, or that did not fit a graph's stage."""
        if choice is None and self._fed.sampled is None:
            return
        kept = self._fed.wanted(item.tokens)
        if choice is not None:
            kept &= choice.kept(len(kept))
        for axis, places in zip(plan.axes, item.axes, strict=True):
            if axis.subset is not None and axis.subset.axis is None:
                whole_axis = self._tokens.widened(self._tokens.places(axis._replace(subset=None)))
                kept &= (places >= 0) | (whole_axis < 0)
        self._thinner.restrict(kept)

    def _plan(self, pending: PendingPass) -> tuple[Plan, NDArray[np.int64] | None]:
        """Return the plan, and each row's index among the distinct rows, or None if in order."""
        contents, grid = self.contents, self._grid
        two_sided = bool(grid.length and (grid.encoder_length or grid.samples))
        key = None
        if contents.size <= CACHED_ROWS and not pending.continuation:
            has_context = any(call_log.has_context for call_log in contents.call_logs)
            tags = (*pending.context.items(),) if has_context else ()
            key = (*contents.call_logs, tuple(contents.numbers), two_sided, tags)
            if (cached := _plans.get(key)) and cached[0].fits(contents):
                return cached
        sources = _last_outputs.get(pending.feed) if pending.continuation else None
        trust_shapes = pending.continuation is None or pending.continuation.same_rows
        blind = pending.continuation and pending.feed and pending.feed.logits_follow and not sources
        last_rows = len(self._fed.requests) if blind else 0
        planner = Planner(
            contents,
            self._tokens,
            two_sided,
            sources or [],
            trust_shapes,
            bool(pending.choice),
            last_rows,
        )
        plan = planner.plan(pending.initial_context, pending.context)
        numbers = [
            number for tensor in plan.tensors for number in tensor.contents[1:] or tensor.contents
        ]
        order = None
        if numbers != list(range(len(contents.starts) - 1)):
            spans = (np.arange(contents.starts[n], contents.starts[n + 1]) for n in numbers)
            order = np.concatenate([np.zeros(0, np.int64), *spans])
        if key is not None and not plan.found:
            if len(_plans) >= _CACHED_PLANS:
                del _plans[next(iter(_plans))]
            _plans[key] = plan, order
        return plan, order

    def _remember_outputs(self, feed: Feed, plan: Plan, axes: list[Places]) -> None:
        sources = [
            Source(
                tensor.view.width,
                self.contents.hashes_of(tensor.contents[0]).copy(),
                axes[plan.layout.tensors[tensor.index].axis][: len(self._fed.table)],
            )
            for tensor in reversed(plan.last_outputs)
        ]
        _last_outputs.set(feed, sources)

    def _thin(self, item: Pass, plan: Plan) -> dict[int, NDArray[np.int64]]:
        """Leave only the kept tokens' rows, and those with NaN or Inf. Return which those are."""
        contents, thinner = self.contents, self._thinner
        held = np.ones(contents.size, bool) if contents.held is None else contents.held
        where = np.cumsum(held) - 1
        nonfinite = np.zeros(contents.size, bool)
        nonfinite[held] = is_nonfinite(contents.rows)
        axes: dict[tuple[int, bytes], int] = {}
        places: list[Places] = []
        specs, rows, top, stored = [], [], [], {}
        for tensor, spec in zip(plan.tensors, plan.layout.tensors, strict=True):
            starts = contents.starts[tensor.contents[1:] or tensor.contents]
            span = starts[:, None] + np.arange(spec.rows)
            if spec.axis == UNMAPPED:
                wanted = np.arange(spec.rows) < thinner.budget
            else:
                wanted = thinner.rows_kept(item.axes[spec.axis], spec.rows)
            wanted[np.flatnonzero(nonfinite[span].any(axis=0))[:NONFINITE_ROWS]] = True
            wanted &= held[span].all(axis=0)
            left = stored[tensor.index] = np.flatnonzero(wanted)
            axis = UNMAPPED
            if spec.axis != UNMAPPED:
                axis = axes.setdefault((spec.axis, np.packbits(wanted).tobytes()), len(axes))
                if axis == len(places):
                    renumbered = np.append(np.where(wanted, np.cumsum(wanted) - 1, -1), -1)
                    places.append(renumbered[item.axes[spec.axis]])
            specs.append(spec._replace(rows=len(left), axis=axis))
            rows.append(where[span[:, left]].reshape(-1))
            if spec.logits:
                top.append(tensor.top + left)
        nothing = np.zeros(0, np.int64)
        item.layout = Layout(plan.layout.calls, tuple(specs))
        item.axes = np.array(places, np.int32).reshape(len(places), len(item.tokens))
        item.rows = take(contents.rows, np.concatenate([nothing, *rows]))
        item.top = take(contents.top, np.concatenate([nothing, *top]))
        return stored


def _replayed(schedule: Schedule | None) -> Schedule:
    return (schedule or Schedule()).model_copy(update={"graph": True})


def _salted(tokens: NDArray[np.void], salt: int) -> NDArray[np.void]:
    tokens = tokens.copy()
    for column in (tokens["name"], tokens["previous"]):
        column[column != 0] ^= np.uint64(salt % (1 << 64))
    return tokens
