"""A tape that shows each call's tensors to a visitor, which may change them. Only for `isolate`."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from layerdiff.capture.model import parallel
from layerdiff.capture.model.adapter import Feed
from layerdiff.capture.model.module_info import ModuleInfo
from layerdiff.capture.state import context
from layerdiff.capture.trace.shapes import Axis
from layerdiff.capture.trace.tape import Chunk, Tape
from layerdiff.capture.trace.tokens import TokenTable
from layerdiff.capture.trace.views import TensorView, TensorViews
from layerdiff.capture.trace.whole import Keeper
from layerdiff_core.format.site_keys import place_of, site_key
from layerdiff_core.rows import Rows


class Seen(NamedTuple):
    key: str
    tensor: Tensor  # as the model has it
    rows_first: Tensor  # a view of it whose leading dimensions count rows
    width: int
    tokens: Rows  # TOKEN, for each row; the name is 0 for a row of no token
    is_logits: bool


class Boundary(NamedTuple):
    """A call's beginning or end."""

    tape: "BoundaryTape"
    info: ModuleInfo
    seen: list[Seen]
    arguments: tuple[Any, Any] | None  # None at the end


class Visitor(Protocol):
    def visit(self, boundary: Boundary) -> dict[int, Tensor]:
        """Return what to summarize in place of some tensors, by their id()."""


class BoundaryTape(Tape):
    visitor: Visitor | None = None

    def __init__(
        self, views: TensorViews, keeper: Keeper, hand_over: Callable[[Chunk], None], feed: Feed
    ) -> None:
        super().__init__(views, keeper, hand_over)
        self.feed, self._careful = feed, True
        self._table = TokenTable(feed.tokens.table, feed.grid, 0)
        self._waiting: list[tuple[str, Tensor, TensorView, parallel.Sharding | None]] = []
        self._running: list[tuple[str, str, int]] = []  # path, place and ordinal
        self._counts: Counter[str] = Counter()
        self._tokens: dict[tuple[Axis, int], Rows] = {}

    def enter(
        self, info: ModuleInfo, args: Any, kwargs: Any, tags: context.Context | None = None
    ) -> None:
        around = self._running[-1][:2] if self._running else ("", "")
        place = place_of(info.path, info.kind, *around)
        self._running.append((info.path, place, self._counts[place]))
        self._counts[place] += 1
        super().enter(info, args, kwargs, tags)
        self._visit(info, self._running[-1], (args, kwargs))

    def exit(self, output: Any) -> None:
        info = self.stack[-1]
        super().exit(output)
        self._visit(info, self._running.pop(), None)

    def _read_special(
        self, slot: str, tensor: Tensor, found: TensorView, sharding: parallel.Sharding | None
    ) -> int:
        self._waiting.append((slot, tensor, found, sharding))
        return 0

    def _visit(
        self, info: ModuleInfo, call: tuple[str, str, int], arguments: tuple[Any, Any] | None
    ) -> None:
        waiting, self._waiting, seen = self._waiting, [], []
        for number, (slot, tensor, found, _) in enumerate(waiting):
            is_main = arguments is None and number == 0
            reading = self.views.read_as(found, tensor.stride(), info, is_main, None)
            if reading and tensor.dtype == found.dtype and not tensor.is_complex():
                view, transposed = reading
                if (tokens := self._tokens_of(view, info)) is not None:
                    key = site_key(self.model.name, call[1], call[2], arguments is None, slot)
                    ordered = tensor.transpose(1, 2) if transposed else tensor
                    seen.append(Seen(key, tensor, ordered, view.width, tokens, view.logits))
        visitor = BoundaryTape.visitor
        shown = visitor.visit(Boundary(self, info, seen, arguments)) if visitor else {}
        for slot, tensor, found, sharding in waiting:
            super()._read_special(slot, shown.get(id(tensor), tensor), found, sharding)

    def _tokens_of(self, view: TensorView, info: ModuleInfo) -> Rows | None:
        split = view.split
        axis = (
            (split.encoder_axis if info.encoder else None) or split.token_axis or split.encoder_axis
        )
        if self.continues and split.rows == len(self.feed.tokens.requests):
            axis = Axis("last")
        if axis is None or not split.rows or (split.maybe_scores and not info.per_head):
            return None
        if (axis, split.rows) not in self._tokens:
            self._tokens[axis, split.rows] = self._table.tokens_of(axis, split.rows)
        return self._tokens[axis, split.rows]
