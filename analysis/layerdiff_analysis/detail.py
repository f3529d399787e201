"""A closer look at one module: its neighbours in the graph, and its whole tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.blocks import places_of
from layerdiff_analysis.align.pairing import TokenPair
from layerdiff_analysis.explain.tiling import column_table
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.sites import entries_and_exits
from layerdiff_analysis.read.source import RunSource, read_index
from layerdiff_core.format.frame import FrameKey
from layerdiff_core.records import TOKEN, ContextValue, Layout
from layerdiff_core.rows import Rows

_FRAMES_SEARCHED = 16
_MOST_ELEMENTS = 16_000_000


@dataclass(eq=False)
class WholePair:
    columns: Rows  # as a tile's, with these requests and contexts
    requests: list[str]
    contexts: list[dict[str, ContextValue]]
    baseline: NDArray[Any]  # [tokens, width]
    candidate: NDArray[Any]


@dataclass(frozen=True)
class Neighbour:
    module: str
    own_code: bool  # the tensor is made or read inside it, and is not its input or output


def neighbours(source: RunSource, module: str) -> tuple[list[Neighbour], list[Neighbour]]:
    """The modules that made its inputs, and those that take its output."""
    for key in sorted(FrameKey(*key) for key in source.frame_keys())[:_FRAMES_SEARCHED]:
        for item in read_index(source, key).frame.passes:
            if any(call.module == module for call in item.layout.calls):
                return _neighbours(item.layout, module)
    return [], []


def _neighbours(layout: Layout, module: str) -> tuple[list[Neighbour], list[Neighbour]]:
    calls = layout.calls
    makers: dict[int, Neighbour | None] = {}
    for index, is_output in entries_and_exits(layout):
        maker = index if is_output else calls[index].parent
        for _, tensor in calls[index].outputs if is_output else calls[index].inputs:
            makers.setdefault(
                tensor, Neighbour(calls[maker].module, not is_output) if maker >= 0 else None
            )
    own = next(call for call in calls if call.module == module)
    made = {tensor for _, tensor in own.outputs}
    inputs = [found for _, tensor in own.inputs if (found := makers[tensor])]
    readers = [Neighbour(c.module, False) for c in calls if made & {t for _, t in c.inputs}]
    if not readers and own.parent >= 0:
        readers = [Neighbour(calls[own.parent].module, True)]
    before, after = (
        [n for n in dict.fromkeys(each) if n.module != module] for each in (inputs, readers)
    )
    return before, after


def whole_pair(
    baseline: RunSource,
    candidate: RunSource,
    module: str,
    module_map: Mapping[str, str | list[str]],
) -> WholePair | None:
    """The module's main output for the first tokens that both runs kept whole."""
    reference, run = RunIndex(baseline), RunIndex(candidate)
    reference.scan()
    if not reference.has_whole_tensors:
        return None
    alignment = Alignment(reference, run, module_map)
    found: list[tuple[TokenPair, NDArray[Any], NDArray[Any]]] = []
    new_pairs, chunks = alignment.advance()
    for token_pairs in map(new_pairs.listed, chunks):
        ours, theirs = alignment.gather(token_pairs)
        node = next(
            (n for n in alignment.nodes if n.site.main and n.site.call.label == module), None
        )
        blocks = node.match.blocks if node else ()
        if node and node.match.placement == "replica":
            blocks = blocks[:1]
        if not blocks or not all(block.is_plain for block in blocks):
            continue
        c = np.stack([places_of(ours, block.candidate[0]) for block in blocks], axis=1).tolist()
        r = np.stack([places_of(theirs, block.baseline[0]) for block in blocks], axis=1).tolist()
        for token_pair, mine, other in zip(token_pairs, c, r, strict=True):
            if all(p in ours.whole for p in mine) and all(p in theirs.whole for p in other):
                rows = [
                    np.concatenate([s.whole[p] for p in ps])
                    for s, ps in ((theirs, other), (ours, mine))
                ]
                found.append((token_pair, rows[0], rows[1]))
        if found and len(found) * len(found[0][1]) >= _MOST_ELEMENTS:
            found = found[: max(_MOST_ELEMENTS // len(found[0][1]), 1)]
            break
    if not found:
        return None
    pairs = [pair for pair, _, _ in found]
    tokens = np.array([pair.candidate[0].token for pair in pairs], TOKEN)
    return WholePair(
        *column_table(pairs, tokens, None),
        baseline=np.stack([row for _, row, _ in found]),
        candidate=np.stack([row for _, _, row in found]),
    )
