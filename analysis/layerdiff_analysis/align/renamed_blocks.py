"""Pairs the modules of a block that an engine names or nests otherwise.

vLLM's Mixtral calls `mlp` `block_sparse_moe`, and its other routers run inside their experts. A
router must be compared, since only that shows which tokens went to other experts.
"""

from collections import Counter
from collections.abc import Iterator

from layerdiff_analysis.align.module_names import ModuleNames
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.sites import CallInfo

_LEAST_SHARED = 2  # names inside the two blocks


def renamed_blocks(names: ModuleNames, candidate: RunIndex) -> dict[CallInfo, CallInfo]:
    calls = candidate.table.calls.values()
    claimed = {other for call in calls for other in names.counterparts(call)}
    pairs: dict[CallInfo, CallInfo] = {}
    for block in calls:
        parents = names.counterparts(block.parent) if block.parent else []
        if len(parents) != 1 or names.counterparts(block) or _name(block).isdigit():
            continue
        ours = _inside(block)
        alike = [
            other
            for other in parents[0].children
            if other not in claimed and len(ours.keys() & _inside(other).keys()) >= _LEAST_SHARED
        ]
        if len(alike) == 1:
            theirs = _inside(alike[0])
            pairs |= {block: alike[0]} | {
                ours[path]: theirs[path] for path in ours if path in theirs
            }
            claimed.add(alike[0])
    return pairs


def moved_modules(
    names: ModuleNames, baseline: RunIndex, candidate: RunIndex
) -> dict[CallInfo, CallInfo]:
    """Modules with one path and one call in both runs, whose callers differ."""
    ours, theirs = _called_once(candidate), _called_once(baseline)
    claimed = {other for call in ours.values() for other in names.counterparts(call)}
    return {
        call: theirs[path]
        for (root, module), call in ours.items()
        if call.key.place != module and not names.counterparts(call)
        for path in names.paths(root, module)
        if path in theirs and theirs[path] not in claimed
    }


def _called_once(run: RunIndex) -> dict[tuple[str, str], CallInfo]:
    calls = [call for call in run.table.calls.values() if call.key.kind == "module"]
    counts = Counter((call.key.root, call.module) for call in calls)
    return {path: call for call in calls if counts[path := (call.key.root, call.module)] == 1}


def _name(call: CallInfo) -> str:
    return call.module.rpartition(".")[2]


def _inside(block: CallInfo) -> dict[str, CallInfo]:
    """The calls of the block's own modules, by their paths from it."""
    prefix = block.key.place + "."
    own = (call for call in _descendants(block) if call.key.place.startswith(prefix))
    return {call.key.place.removeprefix(prefix): call for call in own}


def _descendants(call: CallInfo) -> Iterator[CallInfo]:
    for child in call.children:
        yield child
        yield from _descendants(child)
