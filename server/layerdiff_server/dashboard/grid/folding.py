"""Folding the modules of a repeated block, such as model.layers.14, into one line."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from layerdiff_server.dashboard.grid.query import GridQuery

_NUMBERED = re.compile(r"((?:[^.]*\.)*?[0-9]+)(?:\.(.*))?", re.DOTALL)
FEW_MODULES = 48  # this many labels fit a laptop's screen
FEW_BLOCKS = 2  # a fault in every layer must not unfold them all


@dataclass
class Line:
    label: str
    members: list[int]  # indices into the sheet's modules
    block: str | None = None  # set where the line can be folded or unfolded
    folded: bool = False


def split_block(module: str) -> tuple[str, str]:
    """The path up to its first number, and the rest. A module outside blocks is its own block."""
    match = _NUMBERED.fullmatch(module)
    return (match[1], match[2] or "") if match else (module, "")


def fold_lines(
    modules: Sequence[str], chosen: Sequence[int], query: GridQuery, marked: Collection[str]
) -> list[Line]:
    blocks = {index: split_block(modules[index])[0] for index in chosen}
    sizes = Counter(blocks.values())
    if query.fold == "none" or (query.fold == "auto" and len(chosen) <= FEW_MODULES):
        unfolded = set(sizes)
    elif query.fold == "auto":
        of_marked = dict.fromkeys(split_block(module)[0] for module in marked)
        unfolded = set([block for block in of_marked if sizes[block] > 1][:FEW_BLOCKS])
    else:
        unfolded = set()
    unfolded ^= set(query.flip)

    lines: list[Line] = []
    folded: dict[str, Line] = {}
    for index, block in blocks.items():
        if sizes[block] == 1:
            lines.append(Line(modules[index], [index]))
        elif block in unfolded:
            lines.append(Line(modules[index], [index], block))
        elif block in folded:
            folded[block].members.append(index)
        else:
            folded[block] = Line(block, [index], block, folded=True)
            lines.append(folded[block])
    return lines
