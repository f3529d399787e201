"""From a captured log and a choice of rows to what one replay copies, and the log of its pass."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from layerdiff.capture.model.module_info import ModuleInfo
from layerdiff.capture.state.control import Choice, is_chosen
from layerdiff.capture.trace.graph_tape import Probed, ProbedGraph
from layerdiff.capture.trace.shapes import Subset
from layerdiff.capture.trace.views import TensorView, TensorViews
from layerdiff.capture.trace.whole import Reason, reason_to_keep
from layerdiff.kernels.graphs.copies import COPY, Region
from layerdiff.kernels.graphs.stage import (
    ALIGNMENT,
    RESULT_ROWS,
    SPAN,
    HostSpan,
    Scales,
    Staging,
    aligned,
)

_CACHED = 40


class _Slot(NamedTuple):
    name: str
    view: int  # among the plan's distinct views
    copy: int
    reason: Reason | None
    scale: tuple[int, torch.dtype] | None  # the copy that holds the scales of float8 codes


class Kept(NamedTuple):
    """A staged tensor that is also kept whole."""

    place: int  # in the log
    start: int  # on the stage
    view: TensorView
    reason: Reason
    scales: Scales | None


class Replay(NamedTuple):
    log: tuple[Any, ...]
    staging: Staging
    subsets: list[Subset]  # whose row numbers follow one another in the table of picks
    kept: list[Kept]


class StagingPlan:
    """One part of a graph, as read with one grid and one set of rules."""

    def __init__(
        self, graph: ProbedGraph, log: list[Any], views: TensorViews, rules: Choice
    ) -> None:
        self.unreadable = 0
        self._graph = graph
        self._entries: list[Any] = []
        self.views: list[TensorView] = []
        self._numbers: dict[TensorView, int] = {}
        self._copy_at: dict[int, int] = {}  # by line
        self._copy_views: list[int] = []
        self._copy_bytes: list[int] = []  # of one row
        self._copies: list[tuple[Any, ...]] = []
        self._replays: dict[tuple[TensorView, ...], Replay] = {}
        for entry in log:
            if type(entry) is not Probed:
                self._entries.append(entry)
            elif rules.same_modules(graph.rules) or _is_wanted(entry.info, rules):
                self._add(entry, views, rules)
        self._row_bytes = sum(self._copy_bytes)
        slots = [self.views[entry.view] for entry in self._entries if type(entry) is _Slot]
        self._summaries = sum(len(view.widths) for view in slots)
        self._most_rows = max((view.split.rows for view in self.views), default=0)
        self._all_bytes = sum(
            aligned(size * self.views[n].split.rows)
            for n, size in zip(self._copy_views, self._copy_bytes, strict=True)
        )

    def capacity(self, parts: int) -> int:
        """The most rows of each tensor that fit, where so many parts share the stage."""
        nbytes = len(self._graph.stage.memory) // parts
        by_bytes = (nbytes - ALIGNMENT * len(self._copies)) // max(self._row_bytes, 1)
        by_bytes = max(self._most_rows, 1) if self._all_bytes <= nbytes else by_bytes
        return min(by_bytes, RESULT_ROWS // parts // max(self._summaries, 1))

    def replay(self, narrowed: tuple[TensorView, ...]) -> Replay:
        """`narrowed` has, for each of `views`, the view of the rows to read."""
        if narrowed not in self._replays:
            if len(self._replays) >= _CACHED:
                del self._replays[next(iter(self._replays))]
            self._replays[narrowed] = self._lay_out(narrowed)
        return self._replays[narrowed]

    def _add(self, entry: Probed, views: TensorViews, rules: Choice) -> None:
        region, info = entry.region, entry.info
        found = views[torch.Size(region.shape), region.dtype]
        reading = views.read_as(found, region.strides, info, entry.is_main, entry.sharding)
        if reading is None:
            return
        view, transposed = reading
        region = region.transposed() if transposed else region
        if (copy := self._copy(entry.line, region, view, view.width)) is None:
            return
        scale = None
        if entry.scale is not None:
            scales, line = entry.scale
            if prod(scales.shape) == 1:  # repeat it for each row
                scales = scales._replace(shape=(view.split.rows,), strides=(0,))
            groups, rest = divmod(prod(scales.shape), view.split.rows)
            if rest or transposed or view.logits or len(view.widths) > 1:
                self.unreadable += 1
                return
            if (scale_copy := self._copy(line, scales, view, groups)) is None:
                return
            scale = scale_copy, scales.dtype
        asked = rules.full is not None and rules.full.matches(info.path, info.cls)
        reason = reason_to_keep(replace(info, whole=True) if asked else info, view, entry.is_output)
        self._entries.append(_Slot(entry.slot, self._numbers[view], copy, reason, scale))

    def _copy(self, line: int, region: Region, view: TensorView, width: int) -> int | None:
        """The number of the copy that stages `width` columns for each of the view's rows."""
        if (strides := region.as_rows(width)) is None:
            self.unreadable += 1
            return None
        number = self._numbers.setdefault(view, len(self._numbers))
        self.views += [view] * (number == len(self.views))
        copy = self._copy_at.setdefault(line, len(self._copies))
        if copy < len(self._copies):
            return copy if self.views[self._copy_views[copy]].split == view.split else None
        rows, items = strides
        probe, size = self._graph.probe_of[line], region.dtype.itemsize
        self._copies.append((probe, region.address, 0, -1, 0, width * size, *rows, *items, size))
        self._copy_views.append(number)
        self._copy_bytes.append(width * size)
        return copy

    def _lay_out(self, narrowed: tuple[TensorView, ...]) -> Replay:
        subsets, picks, pick_at = [], 0, {}
        for view in narrowed:
            if (subset := view.split.subset) and subset.axis and subset not in pick_at:
                subsets.append(subset)
                pick_at[subset], picks = picks, picks + view.split.rows
        copies = np.array(self._copies, COPY)
        copies["rows"] = np.array([view.split.rows for view in narrowed])[self._copy_views]
        starts = [
            pick_at.get(view.split.subset, -1) if view.split.subset else -1 for view in narrowed
        ]
        copies["picks"] = np.array(starts)[self._copy_views]
        # What is downloaded whole lies last, so that one copy brings it all.
        downloaded = np.array([not self._graph.stage.reads(view.dtype) for view in narrowed], bool)
        last = downloaded[self._copy_views]
        for entry in self._entries:
            if type(entry) is _Slot and entry.scale is not None:
                last[[entry.copy, entry.scale[0]]] = True
            elif type(entry) is _Slot and narrowed[entry.view].logits:
                last[entry.copy] = True
        order = np.argsort(last, kind="stable")
        sizes = aligned(copies["rows"] * copies["row_bytes"])[order]
        copies["target"][order] = sizes.cumsum() - sizes
        lines = np.array(list(self._copy_at), np.int64)
        staging = Staging(lines, copies, {}, [], 0, int(sizes.sum()))
        log, kept = self._write_log(narrowed, staging)
        return Replay(log, staging, subsets, kept)

    def _write_log(
        self, narrowed: tuple[TensorView, ...], staging: Staging
    ) -> tuple[tuple[Any, ...], list[Kept]]:
        log: list[Any] = []
        firsts: dict[Any, int] = {}
        kept, targets = [], staging.copies["target"].tolist()
        spans: dict[torch.dtype, list[tuple[int, ...]]] = {}
        for entry in self._entries:
            if type(entry) is not _Slot:
                log.append(entry)
                continue
            view, start = narrowed[entry.view], targets[entry.copy]
            if not (rows := view.split.rows):
                continue
            scales = None
            if entry.scale is not None:
                copy, dtype = entry.scale
                scales = Scales(dtype, targets[copy], self._copy_bytes[copy] // dtype.itemsize)
            if entry.reason:
                kept.append(Kept(len(log), start, view, entry.reason, scales))
            log += entry.name, view
            stride, widths = view.width * view.dtype.itemsize, view.widths
            if view.logits:
                staging.on_host.append(
                    HostSpan(view.dtype, (start, stride, view.width, rows, 0), True)
                )
            if len(widths) == 1 and (entry.copy, scales) in firsts:
                log.append(firsts[entry.copy, scales])
                continue
            firsts[entry.copy, scales] = staging.rows
            for width, column in zip(widths, (0, 0, *np.cumsum(widths[1:]).tolist()), strict=False):
                span = (start + column * view.dtype.itemsize, stride, width, rows, staging.rows)
                staging.rows += rows
                if scales is None and self._graph.stage.reads(view.dtype):
                    spans.setdefault(view.dtype, []).append(span)
                else:
                    staging.on_host.append(HostSpan(view.dtype, span, False, scales))
        staging.spans = {dtype: np.array(own, SPAN) for dtype, own in spans.items()}
        return tuple(log), kept


def _is_wanted(info: ModuleInfo, rules: Choice) -> bool:
    """Whether rules that changed after the capture choose it. Other calls stay, with no tensors."""
    include = rules.include if info.kind == "module" else None
    return is_chosen(info.path, info.cls, include, rules.exclude)
