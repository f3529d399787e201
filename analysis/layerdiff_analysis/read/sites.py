"""Sites: the places in a model where a tensor was seen, gathered over all layouts of a run."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.format.site_keys import place_of, site_key
from layerdiff_core.records import UNMAPPED, Call, ContextValue, Layout, TensorSpec


class CallKey(NamedTuple):
    root: str
    kind: str
    place: str  # the module's path, or for a shared instance its path under this caller
    context: tuple[tuple[str, ContextValue], ...]
    ordinal: int  # among the calls of the step with the same fields above


@dataclass(eq=False)
class CallInfo:
    key: CallKey
    module: str
    cls: str
    parent: "CallInfo | None"
    label: str  # the module's name in the report
    inputs: list["TensorSite"] = field(default_factory=list)
    outputs: list["TensorSite"] = field(default_factory=list)
    children: list["CallInfo"] = field(default_factory=list)


@dataclass(eq=False)
class TensorSite:
    """An input or output of a call."""

    id: int
    call: CallInfo
    is_output: bool
    slot: str
    main: bool  # the call's first output
    spec: TensorSpec  # as first seen
    first_segment_id: int  # the segments of all sites are numbered in one sequence
    twins: list["TensorSite"] = field(default_factory=list)  # first seen with the same tensor

    @cached_property
    def key(self) -> str:
        call = self.call.key
        return site_key(call.root, call.place, call.ordinal, self.is_output, self.slot)

    @cached_property
    def width(self) -> int:
        return self.spec.width

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.spec.dtype or "complex" in self.spec.dtype


@dataclass(eq=False)
class Structure:
    """Where a layout keeps each site's segments, whatever its number of rows."""

    tensors: NDArray[np.intp]  # with `segments` and `axes`: one entry for each distinct segment
    segments: NDArray[np.intp]
    axes: NDArray[np.intp]
    segment_ids: NDArray[np.intp]  # with `entries`: the entry that each id reads
    entries: NDArray[np.intp]
    logits: list[tuple[int, int]]  # (site id, tensor)
    calls: Counter[CallKey]  # how often each was made, by key with ordinal 0
    leaves: frozenset[str]
    offsets: dict[int, int]  # by segment id: its first column in the unsharded row, if recorded


class SiteTable:
    def __init__(self) -> None:
        self.sites: list[TensorSite] = []
        self.order: list[TensorSite] = []  # in order of execution
        self.calls: dict[CallKey, CallInfo] = {}
        self.segment_count = 0
        self._by_key: dict[tuple[object, ...], TensorSite] = {}
        self._label_roots: dict[str, str] = {}
        self._structures: dict[tuple[object, ...], Structure] = {}
        self._by_layout: WeakKeyDictionary[Layout, dict[str, Structure]] = WeakKeyDictionary()

    def structure(self, root: str, layout: Layout, earlier: Counter[CallKey]) -> Structure:
        """`earlier` counts the calls that the same step made in earlier passes."""
        known = {} if earlier else self._by_layout.setdefault(layout, {})
        if root not in known:
            tensors = tuple(t.axis != UNMAPPED and t[3:] for t in layout.tensors)
            key = (root, layout.calls, tensors, frozenset(earlier.items()))
            if key not in self._structures:
                self._structures[key] = self._build(root, layout, earlier)
            known[root] = self._structures[key]
        return known[root]

    def relabel(self, first: list[str]) -> None:
        """These roots' modules get plain paths. A path that is taken gets its root's name too."""
        places = {root: place for place, root in enumerate(first)}
        self._label_roots.clear()
        for call in sorted(self.calls.values(), key=lambda c: places.get(c.key.root, len(places))):
            call.label = self._label(call.key, call.module)

    def _label(self, key: CallKey, module: str) -> str:
        label = module
        if key.kind == "backward" and not label.endswith(("backward", "grad")):
            label += " (backward)"
        is_own = self._label_roots.setdefault(label, key.root) == key.root
        return label if is_own else f"{key.root}:{label}"

    def _build(self, root: str, layout: Layout, earlier: Counter[CallKey]) -> Structure:
        counts: Counter[CallKey] = Counter()
        infos: list[CallInfo] = []
        for call in layout.calls:
            parent = infos[call.parent] if call.parent >= 0 else None
            context = call.context if call.kind == "dump" else ()
            around = (parent.module, parent.key.place) if parent else ("", "")
            key = CallKey(root, call.kind, place_of(call.module, call.kind, *around), context, 0)
            infos.append(self._call(key._replace(ordinal=earlier[key] + counts[key]), call, parent))
            counts[key] += 1

        known = len(self.sites)
        unreliable = _called_on_varying_rows(layout, counts, infos)
        seen: list[tuple[TensorSite, int]] = []
        for index, is_output in entries_and_exits(layout):
            call, info = layout.calls[index], infos[index]
            for number, (slot, tensor) in enumerate(call.outputs if is_output else call.inputs):
                spec = layout.tensors[tensor]
                if spec.axis != UNMAPPED and spec.width and info.key.place not in unreliable:
                    site = self._site(info, is_output, slot, is_output and number == 0, spec)
                    seen.append((site, tensor))
        self._place_in_order([site for site, _ in seen], known)

        holders: dict[int, list[TensorSite]] = {}
        entries: dict[tuple[int, int], int] = {}
        segment_ids = []
        for site, tensor in seen:
            holders.setdefault(tensor, []).append(site)
            if site.id >= known:
                site.twins = holders[tensor]
            for segment in range(len(site.spec.segments)):
                entry = entries.setdefault((tensor, segment), len(entries))
                segment_ids.append((site.first_segment_id + segment, entry))
        entry_table = np.array(list(entries), np.intp).reshape(-1, 2)
        segment_table = np.array(segment_ids, np.intp).reshape(-1, 2)
        parents = {call.parent for call in layout.calls}
        return Structure(
            tensors=entry_table[:, 0],
            segments=entry_table[:, 1],
            axes=np.array([layout.tensors[tensor].axis for tensor, _ in entries], np.intp),
            segment_ids=segment_table[:, 0],
            entries=segment_table[:, 1],
            logits=[(site.id, tensor) for site, tensor in seen if layout.tensors[tensor].logits],
            calls=counts,
            offsets={
                site.first_segment_id + number: segment.offset
                for site, tensor in seen
                for number, segment in enumerate(layout.tensors[tensor].segments)
                if segment.offset is not None
            },
            leaves=frozenset(c.module for i, c in enumerate(layout.calls) if i not in parents),
        )

    def _call(self, key: CallKey, call: Call, parent: CallInfo | None) -> CallInfo:
        if key not in self.calls:
            label = self._label(key, call.module)
            self.calls[key] = CallInfo(key, call.module, call.cls, parent, label)
            if parent:
                parent.children.append(self.calls[key])
        return self.calls[key]

    def _site(
        self, call: CallInfo, output: bool, slot: str, main: bool, spec: TensorSpec
    ) -> TensorSite:
        key = (call.key, output, slot, tuple(segment.width for segment in spec.segments))
        if key not in self._by_key:
            site = TensorSite(len(self.sites), call, output, slot, main, spec, self.segment_count)
            self.segment_count += len(spec.segments)
            self.sites.append(site)
            (call.outputs if output else call.inputs).append(site)
            self._by_key[key] = site
        return self._by_key[key]

    def _place_in_order(self, sites: list[TensorSite], known: int) -> None:
        """New sites go just before the next known one, so a later pipeline stage comes later."""
        if len(self.sites) == known:
            return
        before: dict[int, list[TensorSite]] = {}
        waiting: list[TensorSite] = []
        for site in dict.fromkeys(sites):
            if site.id >= known:
                waiting.append(site)
            elif waiting and site.is_output:
                before[site.id], waiting = waiting, []
        self.order = [s for site in self.order for s in (*before.get(site.id, ()), site)] + waiting


def entries_and_exits(layout: Layout) -> list[tuple[int, bool]]:
    """Each call's entry and exit, in the order they happened."""
    events: list[tuple[int, bool]] = []
    running: list[int] = []
    for index, call in enumerate(layout.calls):
        while running and running[-1] != call.parent:
            events.append((running.pop(), True))
        running.append(index)
        events.append((index, False))
    return events + [(index, True) for index in reversed(running)]


def _called_on_varying_rows(
    layout: Layout, counts: Counter[CallKey], infos: list[CallInfo]
) -> set[str]:
    """Modules called once for each expert. Their rows match the tokens in number only by chance."""
    return {
        info.key.place
        for call, info in zip(layout.calls, infos, strict=True)
        if call.kind == "module"
        and call.outputs
        and layout.tensors[call.outputs[0][1]].axis == UNMAPPED
        and counts[info.key._replace(ordinal=0)] > 1
    }
