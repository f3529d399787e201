"""A run laid against itself: each copy of a prefix against the one with the plainest schedule."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.occurrences import TokenOccurrence
from layerdiff_analysis.align.pairing import TokenPair, TokenPairs
from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_analysis.read.schedules import complexity
from layerdiff_analysis.read.sites import entries_and_exits
from layerdiff_core.records import UNMAPPED, Pass, TokenFlag
from layerdiff_core.rows import BUCKETS

Copy = list[TokenOccurrence]  # on each of the ranks that share its work

_VOTES_OF_A_PASS = 2  # a fault of a whole batch must not outvote the other batches
_MOST_VOTERS = 64
_NOT_FINITE = 1e15  # stands for a result that has NaN or Inf


class Copies(Alignment):
    def __init__(self, run: RunIndex) -> None:
        self._results = {ref: _results(run.load(ref)) for ref in run.scan()}
        super().__init__(run, run, {})
        self.candidate_occurrences, self.inferred = self.baseline_occurrences, {}
        self._is_paired = False
        # By the number of a prefix's standard: the copy whose result is nearest to all the others.
        self.central: dict[int, int] = {}

    def _new_pairs(self) -> TokenPairs:
        every, result = (
            self.baseline_occurrences,
            TokenPairs(self.baseline_occurrences, self.baseline_occurrences),
        )
        if self._is_paired:
            return result
        self._is_paired, are_replicas = True, _ranks_are_replicas(self.candidate)
        pairs, complexities = [], cache(partial(complexity, self.candidate))
        repeated = np.flatnonzero(every.counts > 1)
        for place in repeated[np.argsort(every.firsts[repeated])].tolist():
            occurrences = every.listed(every.numbers_at(place))
            first = occurrences[0]
            is_nameless = first.token["flags"] & int(TokenFlag.ANONYMOUS)
            if is_nameless and not len(first.ref.conditions):
                continue
            for copies in _grouped(occurrences, are_replicas):
                standard = self._standard(copies, complexities)
                self.central[standard[0].number] = self._backed(copies)[0].number
                pairs += [TokenPair(copy, standard) for copy in copies if copy is not standard]
        self._results.clear()
        places = {ref: place for place, ref in enumerate(self.candidate.passes)}
        result.extend(sorted(pairs, key=lambda pair: places[pair.candidate[0].ref]))
        return result

    def _standard(
        self, copies: list[Copy], complexities: Callable[[PassRef], NDArray[np.int64]]
    ) -> Copy:
        """A finite copy with the plainest schedule. Among equals, and among replicas, they vote."""
        finite = [copy for copy in copies if self._result(copy)[0] < _NOT_FINITE / 2] or copies
        streams: dict[str, dict[int, list[Copy]]] = {}
        for copy in finite:
            ref, slot = copy[0].parts[0]
            levels = streams.setdefault(ref.frame.stream, {})
            levels.setdefault(int(complexities(ref)[slot]), []).append(copy)
        plainest = sorted((min(levels.items()) for levels in streams.values()), key=itemgetter(0))
        if len(plainest) == 2 and plainest[0][0] < plainest[1][0]:  # two cannot outvote each other
            del plainest[1]
        return self._backed([copy for _, own in plainest for copy in own])

    def _result(self, copy: Copy) -> NDArray[np.float32]:
        return np.asarray(self._results[copy[-1].ref][copy[-1].parts[0][1]])

    def _backed(self, copies: list[Copy]) -> Copy:
        """The copy whose result is nearest to the others'."""
        if len(copies) < 3:
            return copies[0]
        voters = copies[:: -(-len(copies) // _MOST_VOTERS)]
        results = np.array([self._result(copy) for copy in voters], np.float64)
        distances = np.sqrt(np.linalg.norm(results[:, None] - results[None], axis=2))
        return voters[int((distances @ np.array(votes(voters))).argmin())]


def votes(copies: list[Copy]) -> list[float]:
    counts = Counter(copy[0].ref for copy in copies)
    return [min(_VOTES_OF_A_PASS / counts[copy[0].ref], 1) for copy in copies]


def _grouped(occurrences: list[TokenOccurrence], are_replicas: bool) -> list[list[Copy]]:
    """Group a token's copies by model. A request that was served again counts twice."""
    roots: dict[str, dict[object, Copy]] = {}
    for each in occurrences:
        ref = each.ref
        work = (ref.step, ref.request_of(int(each.token["sequence"])), each.parts[0][1])
        copies = roots.setdefault(ref.root, {})
        copies.setdefault(id(each) if are_replicas else work, []).append(each)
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
            results[found] = np.where(is_sound, rows["buckets"], _NOT_FINITE)
            waiting &= ~found
        if len(axes) == len(item.axes) or not waiting.any():
            break
    return results
