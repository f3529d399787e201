"""Dumps list calls as they complete. This puts them back inside one another."""

from collections.abc import Iterable, Iterator

from layerdiff.arrays.importers.dump import Entry
from layerdiff_core.config.rules import is_inside


def nest_by_name(completed: Iterable[Entry]) -> list[Entry]:
    """A module encloses the submodules that completed just before it, and what lay among them."""
    outermost: list[Entry] = []
    for entry in completed:
        if entry.kind == "module":
            first = len(outermost)
            for index in reversed(range(len(outermost))):
                if outermost[index].kind != "module":
                    continue
                if not is_inside(outermost[index].name, entry.name):
                    break
                first = index
            entry.children = outermost[first:]
            del outermost[first:]
        outermost.append(entry)
    return outermost


def in_order_of_entry(outermost: list[Entry]) -> Iterator[tuple[Entry, int]]:
    """Each entry with the place of its parent in this same order, or -1."""
    waiting = [(entry, -1) for entry in reversed(outermost)]
    place = 0
    while waiting:
        entry, parent = waiting.pop()
        yield entry, parent
        waiting += [(child, place) for child in reversed(entry.children)]
        place += 1
