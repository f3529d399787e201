"""From a pass's log to its layout: the calls, the edges between them, and each tensor's axis."""

import re

import numpy as np
from numpy.typing import NDArray

from layerdiff.capture.contents import Contents
from layerdiff.capture.context import difference, laid_over
from layerdiff.capture.forms import TOKENS, Axis, Form
from layerdiff.capture.plan import CallNode, Node, Plan, Source, call_of, spec_of
from layerdiff.capture.sites import Site
from layerdiff.capture.tape import RETURN
from layerdiff.capture.tokens import Places, TokenTable, find_rows
from layerdiff_core.records import UNMAPPED, ContextValue, Layout

_MEMORY_SLOT = re.compile(r"encoder_(hidden|out|last)|key_value_states|^memory$")
_PER_HEAD_CLASS = re.compile(r"Norm|Rotary|Linear")
_RECENT = 3  # tensors of one width from which rows may have been picked


class Planner:
    """Reads one log. With `trust_shapes` off, only hashes say whose a row is."""

    def __init__(
        self,
        contents: Contents,
        tokens: TokenTable,
        two_sided: bool,
        sources: list[Source],
        trust_shapes: bool,
    ) -> None:
        self._contents, self._tokens, self._sources = contents, tokens, sources
        self._two_sided, self._trust_shapes = two_sided, trust_shapes
        self._calls: list[CallNode] = []
        self._nodes: list[Node] = []
        self._by_content: dict[int, list[Node]] = {}
        self._recent: dict[int, list[Node]] = {}
        self._found: list[Places] = []
        self._probes: list[tuple[int, int]] = []
        self._last_outputs: list[Node] = []
        self._tops = 0

    def plan(self, initial: dict[str, ContextValue], own: dict[str, ContextValue]) -> Plan:
        log = [entry for script in self._contents.scripts for entry in script.log]
        numbers = iter(self._contents.numbers)
        node_at = {}
        call: CallNode | None = None  # whose tensors are being read
        running: CallNode | None = None
        returned = False
        for place, entry in enumerate(log):
            if type(entry) is Site:
                call = running = self._begin(entry, running)
                returned = False
            elif entry is RETURN and running is not None:
                call, running, returned = running, running.parent, True
            elif type(entry) is tuple and call is not None:
                call.context = difference(own, laid_over(initial, entry))
            elif type(entry) is Form and call is not None:
                contents = [next(numbers) for _ in entry.widths]
                if entry.cut.maybe_scores and not _PER_HEAD_CLASS.search(call.site.cls):
                    continue
                slot = log[place - 1]
                if call.site.pairwise or (returned and _has_no_tokens(call)):
                    node = self._add(entry, contents, None)
                else:
                    node = (self._output if returned else self._input)(call, slot, entry, contents)
                (call.outputs if returned else call.inputs).append((slot, node))
                node_at[place - 1] = node.index
        return self._finish(node_at)

    def _begin(self, site: Site, parent: CallNode | None) -> CallNode:
        in_tower = site.encoder or (parent is not None and parent.in_tower)
        call = CallNode(len(self._calls), site, parent, in_tower, parent.depth + 1 if parent else 1)
        self._calls.append(call)
        return call

    def _input(self, call: CallNode, slot: str, form: Form, contents: list[int]) -> Node:
        cut, equal = form.cut, self._by_content.get(contents[0])
        is_memory = self._two_sided and bool(_MEMORY_SLOT.search(slot))
        if self._two_sided and call.parent and not (call.site.encoder or call.parent.in_tower):
            # A tower is the part of a text model that is handed an image, and no tokens.
            if form.is_integer and cut.text:
                call.in_tower = False
            elif equal and not (call.inputs or cut.text or equal[-1].is_memory):
                call.in_tower = any(node is equal[-1] for _, node in call.parent.inputs)
        # An encoder-decoder's own ids and features are the encoder's.
        other = call.in_tower or is_memory or (call.parent is None and "decoder" not in slot)
        other = other and (call.in_tower or is_memory or not cut.text or self._has_encoder(form))
        if equal:
            node = equal[-1]
            either = cut.text and cut.other and not node.is_memory
            if not either or node.axis == (cut.other if other else cut.text):
                node.is_memory |= is_memory
                return node
        axis = (
            self._picked(call, form, contents[0]) if cut.loose or not self._trust_shapes else None
        )
        axis = axis or self._inherited(call.parent, form)
        if axis is None and cut.loose and call.parent and _routes_rows(call.parent):
            return self._add(form, contents, None)
        axis = axis or self._by_shape(call, form, other)
        if axis is None and call.parent and self._last_outputs:
            axis = _shared_axis(self._last_outputs[-1], form)  # from the call just before
        node = self._add(form, contents, axis)
        node.is_memory = is_memory
        return node

    def _output(self, call: CallNode, slot: str, form: Form, contents: list[int]) -> Node:
        cut, equal = form.cut, self._by_content.get(contents[0], [])
        from_memory = bool(call.inputs) and call.inputs[0][1].is_memory
        other = call.in_tower or from_memory or bool(_MEMORY_SLOT.search(slot))
        axis = self._inherited(call, form)
        node = None
        if equal and not form.logits and not (form.split and form.split != equal[-1].form.split):
            # Experts that return only zeros are equal, yet their rows are other tokens'.
            is_leaf = call is self._calls[-1]
            clashes = is_leaf and axis is not None and axis.kind == "found"
            if is_leaf and cut.text and cut.other:
                axis, clashes = axis or self._by_shape(call, form, other), True
            node = next((n for n in reversed(equal) if not clashes or n.axis == axis), None)
        if node is None:
            if axis is None and cut.loose:
                axis = self._picked(call, form, contents[0])
            node = self._add(form, contents, axis or self._by_shape(call, form, other))
        if call.site.encoder and not (call.parent and call.parent.in_tower):
            node.is_memory = True
        if node.axis and not form.is_integer:
            self._last_outputs = [*self._last_outputs[-1:], node]
        return node

    def _has_encoder(self, form: Form) -> bool:
        return form.cut.other is not None and form.cut.other.kind == "encoder"

    def _by_shape(self, call: CallNode, form: Form, other: bool) -> Axis | None:
        cut = form.cut
        if not self._trust_shapes:
            return None
        if cut.text and cut.text.kind == "tail":
            return cut.text if call.site.logits_width else None
        if not self._two_sided:
            return cut.text or cut.other
        if other and (cut.other or call.in_tower):
            return cut.other
        return cut.text or (cut.other if self._has_encoder(form) else None)

    def _inherited(self, call: CallNode | None, form: Form) -> Axis | None:
        if call is None or not call.inputs or not (form.cut.loose or not self._trust_shapes):
            return None
        main = call.inputs[0][1]
        axis = _shared_axis(main, form)
        # Shapes alone do not say that an order was kept, unless the rows were picked.
        return axis if axis and (axis.kind == "found" or form.cut.text != TOKENS) else None

    def _picked(self, call: CallNode, form: Form, content: int) -> Axis | None:
        """Look for the tensor's rows in the enclosing calls' inputs and in recent tensors."""
        hashes = self._contents.hashes_of(content)
        if form.is_integer or not len(hashes):
            return None
        nodes = [node for _, node in call.inputs[:1]]
        enclosing = call.parent
        while enclosing is not None and len(nodes) < 2:
            nodes += [node for _, node in enclosing.inputs[:1]]
            enclosing = enclosing.parent
        for node in dict.fromkeys([*nodes, *reversed(self._recent.get(form.width, []))]):
            if node.axis is None or node.form.width != form.width:
                continue
            self._probes.append((content, node.contents[0]))
            source = self._contents.hashes_of(node.contents[0])
            if (source == hashes[0]).any() and (
                axis := self._find(hashes, source, self._places(node.axis))
            ):
                return axis
        for width, source, places in self._sources:
            if width == form.width and (axis := self._find(hashes, source, places)):
                return axis
        return None

    def _find(
        self, hashes: NDArray[np.uint64], source: NDArray[np.uint64], places: Places
    ) -> Axis | None:
        found = find_rows(hashes, source, places, self._tokens.table)
        if found is None or (found < 0).all():
            return None
        self._found.append(found)
        return Axis("found", len(self._found) - 1)

    def _places(self, axis: Axis) -> Places:
        return self._found[axis.size] if axis.kind == "found" else self._tokens.places(axis)

    def _add(self, form: Form, contents: list[int], axis: Axis | None) -> Node:
        node = Node(len(self._nodes), form, contents, axis)
        if form.logits:
            node.top, self._tops = self._tops, self._tops + form.cut.rows
        self._nodes.append(node)
        self._by_content.setdefault(contents[0], []).append(node)
        if axis is not None and axis.kind != "dump":
            self._recent[form.width] = [*self._recent.get(form.width, [])[1 - _RECENT :], node]
        return node

    def _finish(self, node_at: dict[int, int]) -> Plan:
        axes = list(dict.fromkeys(node.axis for node in self._nodes if node.axis))
        numbers = {axis: number for number, axis in enumerate(axes)}
        tensors = tuple(spec_of(n, numbers[n.axis] if n.axis else UNMAPPED) for n in self._nodes)
        layout = Layout(tuple(map(call_of, self._calls)), tensors)
        starts = self._contents.starts
        sources = [np.arange(starts[source], starts[source + 1]) for _, source in self._probes]
        firsts = np.repeat([starts[own] for own, _ in self._probes], [len(s) for s in sources])
        probes = firsts.astype(np.int64), np.concatenate([np.zeros(0, np.int64), *sources])
        return Plan(layout, self._nodes, axes, self._found, node_at, self._last_outputs, probes)


def _has_no_tokens(call: CallNode) -> bool:
    """Whether the call's one input, such as distances between positions, shows its output's."""
    if len(call.inputs) != 1 or call.parent is None or call.inputs[0][1].axis is not None:
        return False
    return call.inputs[0][1].form.is_integer or _routes_rows(call.parent)


def _routes_rows(call: CallNode) -> bool:
    """Inside a call that is given each token's experts, rows are in the experts' order."""
    forms = (node.form for _, node in call.inputs[1:])
    return any(form.is_integer and form.cut.loose and len(form.shape) == 2 for form in forms)


def _shared_axis(node: Node, form: Form) -> Axis | None:
    return node.axis if node.form.cut.rows == form.cut.rows and form.shape else None
