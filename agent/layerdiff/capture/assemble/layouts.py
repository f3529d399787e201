"""From a pass's log to its layout: the calls, the edges between them, and each tensor's axis."""

import re

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.assemble.distinct import DistinctTensors
from layerdiff.capture.assemble.plan import (
    Plan,
    PlannedCall,
    PlannedTensor,
    Source,
    call_of,
    spec_of,
)
from layerdiff.capture.model.module_info import ModuleInfo
from layerdiff.capture.state.context import difference, laid_over
from layerdiff.capture.trace.shapes import TOKENS, Axis
from layerdiff.capture.trace.tape import RETURN
from layerdiff.capture.trace.tokens import Places, TokenTable, find_rows
from layerdiff.capture.trace.views import TensorView
from layerdiff_core.records import UNMAPPED, ContextValue, Layout

_MEMORY_SLOT = re.compile(r"encoder_(hidden|out|last)|key_value_states|^memory$")
_RECENT = 3  # tensors of one width from which rows may have been picked


class Planner:
    """Reads one log. With `trust_shapes` off, rows are traced to tokens by hash alone."""

    def __init__(
        self,
        contents: DistinctTensors,
        tokens: TokenTable,
        two_sided: bool,
        sources: list[Source],
        trust_shapes: bool,
        rows_were_chosen: bool,
        last_rows: int,
    ) -> None:
        self._last_rows = last_rows  # a tensor with this many rows holds each last token's
        self._partial = rows_were_chosen  # a picked row's source may then be unread
        self._contents, self._tokens, self._sources = contents, tokens, sources
        self._two_sided, self._trust_shapes = two_sided, trust_shapes
        self._calls: list[PlannedCall] = []
        self._tensors: list[PlannedTensor] = []
        self._by_content: dict[int, list[PlannedTensor]] = {}
        self._recent: dict[int, list[PlannedTensor]] = {}
        self._found: list[Places] = []
        self._probes: list[tuple[int, int]] = []
        self._last_outputs: list[PlannedTensor] = []
        self._tops = 0

    def plan(self, initial: dict[str, ContextValue], own: dict[str, ContextValue]) -> Plan:
        log = [entry for call_log in self._contents.call_logs for entry in call_log.log]
        numbers = iter(self._contents.numbers)
        tensor_at = {}
        call: PlannedCall | None = None  # whose tensors are being read
        running: PlannedCall | None = None
        returned = False
        for place, entry in enumerate(log):
            if type(entry) is ModuleInfo:
                call = running = self._begin(entry, self._enclose(entry, running))
                returned = False
            elif entry is RETURN and (running := self._enclose(None, running)) is not None:
                call, running, returned = running, running.parent, True
            elif type(entry) is tuple and call is not None:
                call.context = difference(own, laid_over(initial, entry))
            elif type(entry) is TensorView and call is not None:
                contents = [next(numbers) for _ in entry.widths]
                if entry.split.maybe_scores and not call.info.per_head:
                    continue
                slot = log[place - 1]
                if call.info.pairwise or (returned and _has_no_tokens(call)):
                    tensor = self._add(entry, contents, None)
                else:
                    tensor = (self._output if returned else self._input)(
                        call, slot, entry, contents
                    )
                (call.outputs if returned else call.inputs).append((slot, tensor))
                if returned and entry.is_integer and call.parent is not None:
                    call.parent.has_choices = True
                tensor_at[place - 1] = tensor.index
        return self._finish(tensor_at)

    def _enclose(self, info: ModuleInfo | None, running: PlannedCall | None) -> PlannedCall | None:
        """Begin and end the calls that compiled code hides, and that its probes imply."""
        wanted = info.enclosing if info else ()
        while running is not None and running.info.is_implied and running.info not in wanted:
            running = running.parent
        for outer in wanted:
            # Imply no call outside one that was seen, such as the root's.
            if running is None or len(outer.path) > len(running.info.path):
                running = self._begin(outer, running)
        return running

    def _begin(self, info: ModuleInfo, parent: PlannedCall | None) -> PlannedCall:
        in_tower = info.encoder or (parent is not None and parent.in_tower)
        call = PlannedCall(
            len(self._calls), info, parent, in_tower, parent.depth + 1 if parent else 1
        )
        self._calls.append(call)
        return call

    def _input(
        self, call: PlannedCall, slot: str, view: TensorView, contents: list[int]
    ) -> PlannedTensor:
        split, equal = view.split, self._by_content.get(contents[0])
        is_memory = self._two_sided and bool(_MEMORY_SLOT.search(slot))
        if self._two_sided and call.parent and not (call.info.encoder or call.parent.in_tower):
            # A tower is the part of a text model that is handed an image, and no tokens.
            # Integers are no image, though they may have no token axis, as M-RoPE's positions.
            if view.is_integer:
                call.in_tower &= not split.token_axis
            elif equal and not (call.inputs or split.token_axis or equal[-1].is_memory):
                call.in_tower = any(tensor is equal[-1] for _, tensor in call.parent.inputs)
        # An encoder-decoder's own ids and features are the encoder's.
        other = call.in_tower or is_memory or (call.parent is None and "decoder" not in slot)
        other = other and (
            call.in_tower or is_memory or not split.token_axis or self._has_encoder(view)
        )
        if equal:
            tensor = equal[-1]
            either = split.token_axis and split.encoder_axis and not tensor.is_memory
            if not either or tensor.axis == (split.encoder_axis if other else split.token_axis):
                tensor.is_memory |= is_memory
                return tensor
        axis = (
            self._picked(call, view, contents[0])
            if split.maybe_gathered or not self._trust_shapes
            else None
        )
        axis = axis or self._inherited(call.parent, view)
        if axis is None and split.maybe_gathered and call.parent and _routes_rows(call.parent):
            return self._add(view, contents, None)
        if axis is None and split.maybe_routed and call.parent and call.parent.has_choices:
            return self._add(view, contents, None)
        axis = axis or self._by_shape(call, view, other)
        if axis is None and call.parent and self._last_outputs:
            axis = _shared_axis(self._last_outputs[-1], view)  # from the call just before
        tensor = self._add(view, contents, axis)
        tensor.is_memory = is_memory
        return tensor

    def _output(
        self, call: PlannedCall, slot: str, view: TensorView, contents: list[int]
    ) -> PlannedTensor:
        split, equal = view.split, self._by_content.get(contents[0], [])
        from_memory = bool(call.inputs) and call.inputs[0][1].is_memory
        other = call.in_tower or from_memory or bool(_MEMORY_SLOT.search(slot))
        axis = self._inherited(call, view)
        tensor = None
        if (
            equal
            and not view.logits
            and not (view.sharding and view.sharding != equal[-1].view.sharding)
        ):
            # Share a tensor only on the same axis. Two experts can both return zeros.
            is_leaf = call is self._calls[-1]
            clashes = is_leaf and axis is not None and axis.kind == "found"
            if is_leaf and split.token_axis and split.encoder_axis:
                axis, clashes = axis or self._by_shape(call, view, other), True
            tensor = next((n for n in reversed(equal) if not clashes or n.axis == axis), None)
        if tensor is None:
            if axis is None and split.maybe_gathered:
                axis = self._picked(call, view, contents[0])
            is_routed = split.maybe_routed and call.inputs and call.inputs[0][1].axis is None
            axis = None if is_routed else axis or self._by_shape(call, view, other)
            tensor = self._add(view, contents, axis)
        if call.info.encoder and not (call.parent and call.parent.in_tower):
            tensor.is_memory = True
        if tensor.axis and not view.is_integer:
            self._last_outputs = [*self._last_outputs[-1:], tensor]
        return tensor

    def _has_encoder(self, view: TensorView) -> bool:
        return view.split.encoder_axis is not None and view.split.encoder_axis.kind == "encoder"

    def _by_shape(self, call: PlannedCall, view: TensorView, other: bool) -> Axis | None:
        split = view.split
        if not self._trust_shapes:
            is_last = split.subset.axis if split.subset else split.rows == self._last_rows
            return Axis("last") if self._last_rows and is_last else None
        if split.token_axis and split.token_axis.kind == "tail":
            return split.token_axis if call.info.logits_width else None
        if not self._two_sided:
            return split.token_axis or split.encoder_axis
        if other and (split.encoder_axis or call.in_tower):
            return split.encoder_axis
        return split.token_axis or (split.encoder_axis if self._has_encoder(view) else None)

    def _inherited(self, call: PlannedCall | None, view: TensorView) -> Axis | None:
        if (
            call is None
            or not call.inputs
            or not (view.split.maybe_gathered or not self._trust_shapes)
        ):
            return None
        main = call.inputs[0][1]
        axis = _shared_axis(main, view)
        # Inherit the axis of picked rows. For other rows an equal shape does not prove the order.
        return axis if axis and (axis.kind == "found" or view.split.token_axis != TOKENS) else None

    def _picked(self, call: PlannedCall, view: TensorView, content: int) -> Axis | None:
        """Look for the tensor's rows in the enclosing calls' inputs and in recent tensors."""
        hashes = self._contents.hashes_of(content)
        if view.is_integer or not len(hashes):
            return None
        tensors = [tensor for _, tensor in call.inputs[:1]]
        enclosing = call.parent
        while enclosing is not None and len(tensors) < 2:
            tensors += [tensor for _, tensor in enclosing.inputs[:1]]
            enclosing = enclosing.parent
        for tensor in dict.fromkeys([*tensors, *reversed(self._recent.get(view.width, []))]):
            if tensor.axis is None or tensor.view.width != view.width:
                continue
            self._probes.append((content, tensor.contents[0]))
            source = self._contents.hashes_of(tensor.contents[0])
            may_hold = (source == hashes[0]).any() or (self._partial and not view.split.token_axis)
            if may_hold and (axis := self._find(hashes, source, self._places(tensor.axis))):
                return axis
        for width, source, places in self._sources:
            if width == view.width and (axis := self._find(hashes, source, places)):
                return axis
        return None

    def _find(
        self, hashes: NDArray[np.uint64], source: NDArray[np.uint64], places: Places
    ) -> Axis | None:
        held = np.isin(hashes, source)
        if not (held.any() if self._partial else held.all()):
            return None
        found = find_rows(hashes, source, places, self._tokens.table)
        if (found < 0).all():
            return None
        self._found.append(found)
        return Axis("found", len(self._found) - 1)

    def _places(self, axis: Axis) -> Places:
        return self._found[axis.size] if axis.kind == "found" else self._tokens.places(axis)

    def _add(self, view: TensorView, contents: list[int], axis: Axis | None) -> PlannedTensor:
        if axis is not None and axis.kind != "found":
            axis = axis._replace(subset=view.split.subset)
        tensor = PlannedTensor(len(self._tensors), view, contents, axis)
        if view.logits:
            tensor.top, self._tops = self._tops, self._tops + view.split.rows
        self._tensors.append(tensor)
        self._by_content.setdefault(contents[0], []).append(tensor)
        if axis is not None and axis.kind != "dump":
            self._recent[view.width] = [*self._recent.get(view.width, [])[1 - _RECENT :], tensor]
        return tensor

    def _finish(self, tensor_at: dict[int, int]) -> Plan:
        axes = list(dict.fromkeys(tensor.axis for tensor in self._tensors if tensor.axis))
        numbers = {axis: number for number, axis in enumerate(axes)}
        tensors = tuple(spec_of(n, numbers[n.axis] if n.axis else UNMAPPED) for n in self._tensors)
        layout = Layout(tuple(map(call_of, self._calls)), tensors)
        starts = self._contents.starts
        sources = [np.arange(starts[source], starts[source + 1]) for _, source in self._probes]
        firsts = np.repeat([starts[own] for own, _ in self._probes], [len(s) for s in sources])
        probes = firsts.astype(np.int64), np.concatenate([np.zeros(0, np.int64), *sources])
        return Plan(layout, self._tensors, axes, self._found, tensor_at, self._last_outputs, probes)


def _has_no_tokens(call: PlannedCall) -> bool:
    """Whether the call's only input, such as position distances, shows that it has no tokens."""
    if len(call.inputs) != 1 or call.parent is None or call.inputs[0][1].axis is not None:
        return False
    return call.inputs[0][1].view.is_integer or _routes_rows(call.parent)


def _routes_rows(call: PlannedCall) -> bool:
    """Whether the call is given each token's experts. Rows inside it are sorted by expert."""
    views = (tensor.view for _, tensor in call.inputs[1:])
    return any(
        view.is_integer and view.split.maybe_gathered and len(view.shape) == 2 for view in views
    )


def _shared_axis(tensor: PlannedTensor, view: TensorView) -> Axis | None:
    own, other = tensor.view.split, view.split
    return (
        tensor.axis if (own.rows, own.subset) == (other.rows, other.subset) and view.shape else None
    )
