"""A run laid against itself: each copy of a prefix against the copy that the others back."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.records import UNMAPPED, Pass, TokenFlag
from layerdiff_core.rows import BUCKETS
from layerdiff_server.analysis.align.alignment import Alignment
from layerdiff_server.analysis.align.occurrences import TokenOccurrence
from layerdiff_server.analysis.align.pairing import TokenPair
from layerdiff_server.analysis.read.run_index import RunIndex
from layerdiff_server.analysis.read.sites import entries_and_exits

Copy = list[TokenOccurrence]  # on each of the ranks that share its work

_VOTES_OF_A_PASS = 2  # a fault of a whole batch must not outvote the other batches
_MOST_VOTERS = 64


class Copies(Alignment):
    def __init__(self, run: RunIndex) -> None:
        self._results = {ref: _results(run.load(ref)) for ref in run.scan()}
        super().__init__(run, run, {})
        self.candidate_occurrences, self.inferred = self.baseline_occurrences, {}
        self._is_paired = False

    def _new_pairs(self) -> list[TokenPair]:
        if self._is_paired:
            return []
        self._is_paired, are_replicas = True, _ranks_are_replicas(self.candidate)
        pairs = []
        for occurrences in self.baseline_occurrences.by_prefix.values():
            first = occurrences[0]
            is_nameless = first.token["flags"] & int(TokenFlag.ANONYMOUS)
            if len(occurrences) < 2 or (is_nameless and not len(first.ref.conditions)):
                continue
            for copies in _grouped(occurrences, are_replicas):
                reference = self._backed(copies)
                pairs += [TokenPair(copy, reference) for copy in copies if copy is not reference]
        self._results.clear()
        places = {ref: place for place, ref in enumerate(self.candidate.passes)}
        return sorted(pairs, key=lambda pair: places[pair.candidate[0].ref])

    def _backed(self, copies: list[Copy]) -> Copy:
        """The copy whose result is nearest to the others'."""
        if len(copies) < 3:
            return copies[0]
        voters = copies[:: -(-len(copies) // _MOST_VOTERS)]
        results = np.array(
            [self._results[c[-1].ref][c[-1].parts[0][1]] for c in voters],
            np.float64,
        )
        distances = np.sqrt(np.linalg.norm(results[:, None] - results[None], axis=2))
        return voters[int((distances @ np.array(votes(voters))).argmin())]


def votes(copies: list[Copy]) -> list[float]:
    counts = Counter(copy[0].ref for copy in copies)
    return [min(_VOTES_OF_A_PASS / counts[copy[0].ref], 1) for copy in copies]


def _grouped(occurrences: list[TokenOccurrence], are_replicas: bool) -> list[list[Copy]]:
    """Each model's copies. A request that was served twice, as after preemption, has two."""
    roots: dict[str, dict[object, Copy]] = {}
    for each in occurrences:
        ref = each.ref
        work = (ref.step, ref.request_of(int(each.token["sequence"])), each.parts[0][1])
        roots.setdefault(ref.root, {}).setdefault(id(each) if are_replicas else work, []).append(
            each
        )
    return [
        [sorted(copy, key=lambda each: each.ref.rank) for copy in copies.values()]
        for copies in roots.values()
    ]


def _ranks_are_replicas(run: RunIndex) -> bool:
    """Whether each rank holds the whole model, as under data parallelism."""
    if any(site.spec.placement for site in run.table.sites) and len(run.ranks) > 1:
        return False
    for (root, _), model in run.models.items():
        first = run.model(root)
        assert first is not None
        matrices = [(path, w) for path, w in first.weights.items() if len(w.shape) > 1]
        same = sum(
            path in model.weights and model.weights[path].hash == w.hash for path, w in matrices
        )
        if 2 * same < len(matrices):
            return False
    return True


def _results(item: Pass) -> NDArray[np.float32]:
    """For each token, the sketch of the last row that the pass made for it, other than logits."""
    results = np.zeros((len(item.tokens), BUCKETS), np.float32)
    waiting, axes = np.ones(len(item.tokens), bool), set[int]()
    for index, is_output in reversed(entries_and_exits(item.layout)):
        for _, tensor in item.layout.calls[index].outputs[:1] if is_output else ():
            spec = item.layout.tensors[tensor]
            if spec.axis in (UNMAPPED, *axes) or spec.logits or "float" not in spec.dtype:
                continue
            if item.layout.calls[index].parent < 0 and len(item.layout.calls) > 1:
                continue  # the root may return logits of its own
            axes.add(spec.axis)
            found = waiting & (item.axes[spec.axis] >= 0)
            rows = item.rows_of(tensor)[0, item.axes[spec.axis, found]]
            is_sound = (rows["nan"] + rows["posinf"] == 0)[:, None]
            results[found], waiting = np.where(is_sound, rows["buckets"], 1e15), waiting & ~found
        if len(axes) == len(item.axes) or not waiting.any():
            break
    return results
