"""Pairs modules whose names differ, as in a port, by their sketches, weights and order."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from layerdiff_analysis.align.blocks import Flags, Floats, Term, joined_buckets, places_of
from layerdiff_analysis.align.gather import Gathered
from layerdiff_analysis.align.module_names import ModuleNames, role
from layerdiff_analysis.align.own_weights import by_module
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.sites import CallInfo, TensorSite
from layerdiff_core.format.sketch import squared_norm

_TOKENS = 8  # whose sketches stand for a tensor
_CLOSE = 0.35  # unrelated tensors are 1.0 or more apart
_SAME_NORM = 2e-4  # a cast or a transpose moves a matrix's norm by less
_NAMED_SHARE = 1 / 3  # with more leaves paired by name, the runs are no ports
_LEAST_SURE_PAIRS = 2


class _Module(NamedTuple):
    call: CallInfo
    made: Floats  # the sketches of its main output
    given: Floats  # and of its first float input
    weight: float  # the norm of its largest weight; NaN if it has none
    is_matrix: bool


def infer_names(
    names: ModuleNames, baseline: RunIndex, candidate: RunIndex, theirs: Gathered, ours: Gathered
) -> dict[CallInfo, CallInfo]:
    """For the candidate's calls that no name leads from."""
    calls = [call for call in candidate.table.calls.values() if call.module and call.outputs]
    leaves = [bool(names.counterparts(call)) for call in calls if not call.children]
    if len(theirs.index) + len(ours.index) > 2 or sum(leaves) >= _NAMED_SHARE * len(leaves):
        return {}
    claimed = {other for call in calls for other in names.counterparts(call)}
    free = [call for call in baseline.table.calls.values() if call.module and call not in claimed]
    mine = _modules([call for call in calls if not names.counterparts(call)], candidate, ours)
    others = _modules(free, baseline, theirs)
    scored: list[tuple[float, CallInfo, CallInfo]] = []
    sure = 0
    for width in mine.keys() & others.keys():
        scores, is_sure = _scores(mine[width], others[width])
        sure += int(is_sure.any(axis=1).sum())
        scores = _with_like_layers(scores, mine[width], others[width])
        scored += [
            (scores[a, b], mine[width][a].call, others[width][b].call)
            for a, b in zip(*np.nonzero(scores > 0), strict=True)
        ]
    pairs: dict[CallInfo, CallInfo] = {}
    for _, call, other in sorted(scored, key=lambda each: -each[0]):
        if call not in pairs and other not in claimed:
            pairs[call] = other
            claimed.add(other)
    return pairs if sure >= _LEAST_SURE_PAIRS else {}


def as_map(pairs: dict[CallInfo, CallInfo]) -> dict[str, str]:
    """With one entry for all the layers that are paired alike."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    compared = (pair for pair in pairs.items() if pair[0].outputs)
    for call, other in sorted(compared, key=lambda pair: pair[0].outputs[0].id):
        groups[role(call.key.place)][call.key.place] = other.key.place
    found: dict[str, str] = {}
    for shared, paths in groups.items():
        targets = {role(target) for target in paths.values()}
        in_step = all(_numbers(path) == _numbers(target) for path, target in paths.items())
        found |= {shared: targets.pop()} if in_step and len(targets) == 1 else paths
    # The first pattern that fits wins, and a * can stand for several components.
    return dict(sorted(found.items(), key=lambda entry: -entry[0].count(".")))


def _numbers(path: str) -> list[str]:
    return [part for part in path.split(".") if part.isdigit()]


def _modules(calls: list[CallInfo], run: RunIndex, side: Gathered) -> dict[int, list[_Module]]:
    """By the width of their output."""
    weights, found = by_module(run), defaultdict(list)
    for call in calls:
        if call.outputs and (made := call.outputs[0]).main and made.is_float:
            own = weights.get((call.key.root, call.module), [])
            largest = max(own, key=lambda weight: np.prod(weight.shape), default=None)
            given = next((site for site in call.inputs if site.is_float), None)
            found[made.width].append(
                _Module(
                    call,
                    _sketches(made, side),
                    _sketches(given, side),
                    largest.norm if largest else np.nan,
                    largest is not None and len(largest.shape) > 1,
                )
            )
    return found


def _sketches(site: TensorSite | None, side: Gathered) -> Floats:
    """Of unit length for each token, and zero where there is no row."""
    count = side.index.shape[2]
    at = np.unique(np.linspace(0, count - 1, _TOKENS).astype(int))
    if site is None:
        return np.zeros((len(at), side.pool["buckets"].shape[1]))
    offsets = np.cumsum([0, *(segment.width for segment in site.spec.segments)]).tolist()
    terms = tuple(
        Term(0, site.first_segment_id + n, segment.width, offsets[n])
        for n, segment in enumerate(site.spec.segments)
    )
    rows = (
        np.nan_to_num(joined_buckets(side, terms)[at]) * (places_of(side, terms[0]) > 0)[at, None]
    )
    sizes = np.sqrt(squared_norm(rows, 1))[:, None]
    return np.asarray(rows / np.where(sizes > 0, sizes, 1))


def _closeness(ours: list[Floats], theirs: list[Floats]) -> Floats:
    """0 for unrelated tensors, and from 1 to 2 for close ones."""
    a, b = (np.array(side).reshape(len(side), -1) for side in (ours, theirs))
    sizes = np.maximum((a * a).sum(axis=1)[:, None], (b * b).sum(axis=1)[None])
    distances = np.sqrt(np.maximum(2 - 2 * (a @ b.T) / np.maximum(sizes, 1e-9), 1e-8))
    return np.where(distances < _CLOSE, 1 + np.log(_CLOSE / distances) / np.log(_CLOSE / 1e-4), 0)


def _scores(ours: list[_Module], theirs: list[_Module]) -> tuple[Floats, Flags]:
    def alike(values: list[list[bool]]) -> Flags:
        return np.equal.outer(*values)

    sides = ours, theirs
    made = _closeness(*([module.made for module in side] for side in sides))
    given = _closeness(*([module.given for module in side] for side in sides))
    same_kind = alike([[module.is_matrix for module in side] for side in sides])
    same_depth = alike([[bool(module.call.children) for module in side] for side in sides])
    same_weights = alike([[module.weight > 0 for module in side] for side in sides])
    has_input = alike([[bool(module.given.any()) for module in side] for side in sides])
    with np.errstate(all="ignore"):
        ratios = np.divide.outer(*([module.weight for module in side] for side in sides))
    weighs_alike = (np.abs(ratios - 1) < _SAME_NORM) & same_kind
    is_matrix = np.array([module.is_matrix for module in ours])[:, None]
    # A faulty module has the right input, and those after it may have only the right weights.
    plausible = (made > 0) & ((given > 0) | (same_depth & (same_kind | ~has_input)))
    plausible |= (given > 0) & same_kind & same_depth & same_weights
    plausible |= weighs_alike & is_matrix
    places = [np.linspace(0, 1, len(side)) for side in sides]
    in_order = 1 - np.abs(np.subtract.outer(*places))
    total = 2 * made + 2 * given + 2 * weighs_alike + same_kind + same_depth + same_weights
    return (total + in_order) * plausible, plausible & ((made > 0) | weighs_alike)


def _with_like_layers(scores: Floats, ours: list[_Module], theirs: list[_Module]) -> Floats:
    """What holds for two roles in one layer holds in the others, in the same order."""
    groups: list[dict[str, list[int]]] = [defaultdict(list), defaultdict(list)]
    for group, side in zip(groups, (ours, theirs), strict=True):
        for number, module in enumerate(side):
            group[role(module.call.key.place)].append(number)
    total = scores.copy()
    for rows in groups[0].values():
        for columns in (each for each in groups[1].values() if len(each) == len(rows)):
            total[rows, columns] += scores[rows, columns].max()
    return total
