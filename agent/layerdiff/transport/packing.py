"""Grouping passes and events into frames of a good size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerdiff_core.events import Event
from layerdiff_core.format import limits
from layerdiff_core.records import Pass

EVENTS_PER_FRAME = 2_000
# A layout takes about this much once compressed, and far more in the header's budget.
_BYTES_PER_CALL = 16
_CALLS_PER_FRAME = 2 * limits.LAYOUT_CALLS


class Parcel(NamedTuple):
    """The contents of one frame."""

    passes: list[Pass]
    events: list[Event]

    def halves(self) -> tuple["Parcel", "Parcel"]:
        if self.passes and self.events:
            return Parcel([], self.events), Parcel(self.passes, [])
        cut = (len(self.passes) + len(self.events)) // 2
        return (
            Parcel(self.passes[:cut], self.events[:cut]),
            Parcel(self.passes[cut:], self.events[cut:]),
        )


def pack(passes: Sequence[Pass], events: Sequence[Event], target_bytes: int) -> list[Parcel]:
    """Events go first, since they describe the passes, and a goodbye goes last."""
    parcels = [Parcel(group, []) for group in _groups(passes, target_bytes)] or [Parcel([], [])]
    leading: list[Event] = [event for event in events if event.kind != "goodbye"]
    starts = range(0, len(leading), EVENTS_PER_FRAME)
    *alone, rest = [leading[start : start + EVENTS_PER_FRAME] for start in starts] or [[]]
    parcels[0].events.extend(rest)
    parcels[:0] = [Parcel([], chunk) for chunk in alone]
    parcels[-1].events.extend(event for event in events if event.kind == "goodbye")
    return [parcel for parcel in parcels if parcel.passes or parcel.events]


def within_limits(parcel: Parcel) -> bool:
    return sum(len(item.rows) for item in parcel.passes) <= limits.FRAME_ROWS and all(
        len(item.layout.calls) <= limits.LAYOUT_CALLS for item in parcel.passes
    )


def _groups(passes: Sequence[Pass], target_bytes: int) -> Iterator[list[Pass]]:
    group: list[Pass] = []
    layouts: set[int] = set()
    size = calls = 0
    for item in passes:
        new_calls = 0 if id(item.layout) in layouts else len(item.layout.calls)
        full = size + _size(item) > target_bytes or calls + new_calls > _CALLS_PER_FRAME
        if group and (full or len(group) == limits.FRAME_PASSES):
            yield group
            group, layouts, size, calls, new_calls = [], set(), 0, 0, len(item.layout.calls)
        group.append(item)
        layouts.add(id(item.layout))
        size += _size(item) + new_calls * _BYTES_PER_CALL
        calls += new_calls
    if group:
        yield group


def _size(item: Pass) -> int:
    arrays = (item.rows, item.tokens, item.axes, item.top, item.conditions)
    return sum(array.nbytes for array in arrays) + len(item.whole)
