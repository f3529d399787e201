"""The dataflow graph, learned from the candidate: who made each tensor, and from what."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from layerdiff_analysis.align.code_kinds import (
    MIXES_ROWS,
    CodeKind,
    glue_kind,
    is_choice,
    leaf_kind,
    scores_experts,
)
from layerdiff_analysis.align.matching import Match
from layerdiff_analysis.align.module_names import ModuleNames, role
from layerdiff_analysis.align.own_weights import OwnWeights, by_module
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.sites import CallInfo, TensorSite
from layerdiff_analysis.rounding import FLOAT32_EPSILON, least_roundoff, row_roundoff
from layerdiff_core.events import InputRounding

# A module's own code is taken to read its inputs and this many of its children's latest tensors.
_RECENT = 16
# A dump, or an import with outputs only, hides about a block's worth of modules before it.
_HIDDEN_BEFORE_DUMP = 9


@dataclass(eq=False)
class MatchedTensor:
    """One input or output of a call that both runs recorded: a node of the graph."""

    site: TensorSite
    match: Match
    owner: CallInfo | None  # whose own code made it; None for what came from outside
    sources: list["MatchedTensor"]  # what that code could read
    unit_roundoff: float  # the relative error that rounding may add here
    roundoff_per_position: float  # angles such as rotary ones lose precision as positions grow
    uncompared_modules: int  # modules inside the owner that were not compared
    is_router: bool  # it holds a score for each expert
    code_kind: CodeKind
    score_scale: float  # what its owner multiplies attention scores by, over the usual 1/√d
    weight_gain: float  # see `OwnWeights.gain`; 0 if unknown
    input_rounding: InputRounding | None = None  # of a quantized kernel that made it

    @property
    def mixes_rows(self) -> bool:
        return self.code_kind in MIXES_ROWS

    @cached_property
    def is_choice(self) -> bool:
        return is_choice(self.site)

    @cached_property
    def width(self) -> int:
        """Of what is compared, which for shards is more than the site's."""
        blocks = self.match.blocks
        copies = max(len({t.rank_slot for b in blocks for t in b.candidate}), 1)
        return sum(b.width for b in blocks) // (copies if self.match.placement == "replica" else 1)

    @cached_property
    def role(self) -> tuple[str, bool, str]:
        """Equal for the same place in each layer."""
        return role(self.site.call.label), self.site.is_output, self.site.slot

    @property
    def from_leaf(self) -> bool:
        return self.site.is_output and not self.site.call.children


def build_graph(
    matches: dict[TensorSite, Match], names: ModuleNames, baseline: RunIndex, candidate: RunIndex
) -> list[MatchedTensor]:
    """The nodes in order of execution."""
    weights = OwnWeights(names, baseline, candidate)
    uncompared_modules = _hidden_modules(matches, candidate)
    least = max(least_roundoff(baseline.environment), least_roundoff(candidate.environment))
    given: dict[CallInfo | None, list[MatchedTensor]] = {None: []}
    made: dict[CallInfo | None, list[MatchedTensor]] = {None: []}

    def readable(call: CallInfo | None) -> list[MatchedTensor]:
        if call not in given:
            assert call is not None
            # If an input was not matched, use everything that the caller could read.
            known = call.inputs and all(s in matches for s in call.inputs if s.is_float)
            given[call], made[call] = [] if known else readable(call.parent), []
            if call.children and (call.parent is None or call.parent.parent is None):
                # A tower that ran earlier hands over features that belong to no token.
                given[call] += [n for n in made[None] if n.site.main][-1:]
        return given[call] + made[call][-_RECENT:]

    def hand_on(until: CallInfo) -> None:
        """End the calls before this one. One with no output hands on its inner tensors."""
        around = set(_ancestry(until))
        while running and running[-1] not in around:
            ended = running.pop()
            if not ended.outputs:
                made[ended.parent] += made[ended]
        running[:] = reversed(list(_ancestry(until)))

    nodes: list[MatchedTensor] = []
    running: list[CallInfo] = []
    projections = {call for call in candidate.table.calls.values() if _is_projection(call, weights)}
    for site in _in_order(matches, baseline, candidate):
        call, match = site.call, matches.get(site)
        hand_on(call)
        readable(call.parent), readable(call)
        if site.is_output and not given[call] and any(s.is_float for s in call.inputs):
            given[call] = readable(call.parent)  # its inputs were recorded only in later passes
        if match is None:
            if site.main:  # an unmatched output is replaced by the call's inner tensors
                made[call.parent] += made[call]
            continue
        owner = call if site.is_output else call.parent
        sources = [n for n in readable(owner) if n.site.call is not call or site.is_output]
        if len(match.hypothesis.candidate) > 1 and match.hypothesis.how == "fused":
            owner = call.parent  # the baseline's sketch cannot be split among the parts
        unseen = uncompared_modules[owner]
        # Compiled experts have no recorded input, but it is that of the router just before them.
        is_routed = owner is call and any(n.is_router for n in made[call.parent][-1:])
        is_bare = owner is not None and not (owner.inputs or owner.children or is_routed)
        if owner is None or owner.key.kind == "backward" or is_bare:
            unseen += _HIDDEN_BEFORE_DUMP  # a backward call also reads the forward pass
        elif not site.is_output and not owner.inputs and not made[owner]:
            # Compiled code hides all that ran between the last probe and this one.
            owner, unseen = _owner_of_gap(owner, uncompared_modules), max(unseen, 1)
        read = [match, *(n.match for n in sources if not n.is_choice)]
        dtypes = {s.spec.dtype for each in read for s in each.hypothesis.sites}
        kind: CodeKind = "opaque"
        if owner is call and not unseen and not any(child.outputs for child in call.children):
            kind = leaf_kind(call, site, weights.of(call))
        elif owner is not None and not unseen:
            children = [(n.code_kind, n.site.width) for n in made[owner] if n.site.main]
            kind = glue_kind(children, site.width, bool(weights.of(owner)))
        node = MatchedTensor(
            site=site,
            match=match,
            owner=owner,
            sources=sources,
            unit_roundoff=max(least, *map(row_roundoff, dtypes | weights.dtypes(owner))),
            roundoff_per_position=FLOAT32_EPSILON * (kind in MIXES_ROWS),
            uncompared_modules=unseen,
            is_router=scores_experts(site, projections),
            code_kind=kind,
            score_scale=weights.score_scale(owner) if owner and kind in MIXES_ROWS else 1.0,
            weight_gain=weights.gain(call) if owner is call else 0.0,
            input_rounding=weights.input_rounding(owner, bool(unseen)) if owner else None,
        )
        if node.from_leaf and any(not s.is_float for s in call.inputs):
            table = weights.dtypes(call, vectors_only=True)
            rounded = (row_roundoff(dtype) / 2 for dtype in table if dtype != "float32")
            node.roundoff_per_position = max([FLOAT32_EPSILON, *rounded])
        nodes.append(node)
        if not site.is_output:
            given[call] = [*given[call], node]
        made[call.parent].append(node)
    return nodes


def _in_order(
    matches: dict[TensorSite, Match], baseline: RunIndex, candidate: RunIndex
) -> list[TensorSite]:
    """Use the baseline's order for imported arrays, which keep no order of execution."""
    ours, theirs = candidate.table.calls.values(), baseline.table.calls.values()
    if any(call.key.kind != "dump" for call in ours) or not any(call.children for call in theirs):
        return candidate.table.order
    places = {site: place for place, site in enumerate(baseline.table.order)}
    return sorted(matches, key=lambda site: places[matches[site].hypothesis.baseline[-1]])


def _ancestry(call: CallInfo | None) -> Iterator[CallInfo]:
    while call is not None:
        yield call
        call = call.parent


def _is_projection(call: CallInfo, weights: OwnWeights) -> bool:
    if not call.outputs or call.children:
        return False
    return leaf_kind(call, call.outputs[0], weights.of(call)) == "matrix"


def _owner_of_gap(entered: CallInfo, uncompared_modules: Counter[CallInfo | None]) -> CallInfo:
    """The nearest of the calls just entered that holds unseen modules, such as a layer's norm."""
    outer = takewhile(lambda call: not call.inputs, _ancestry(entered.parent))
    return next((call for call in outer if uncompared_modules[call]), entered)


def _hidden_modules(matches: dict[TensorSite, Match], run: RunIndex) -> Counter[CallInfo | None]:
    """For each call, the modules that its own code stands for: unrecorded or unmatched ones."""
    uncompared_modules: Counter[CallInfo | None] = Counter()
    compared = {site.call for site in matches}
    calls: dict[tuple[str, str], list[CallInfo]] = {}
    for call in run.table.calls.values():
        calls.setdefault((call.key.root, call.module), []).append(call)
        if call not in compared and call.outputs and call.key.kind == "module":
            ancestor = call.parent
            while ancestor and ancestor not in compared:
                ancestor = ancestor.parent
            uncompared_modules[ancestor] += 1
    for root, path in by_module(run).keys() - calls.keys():
        while path and (root, path) not in calls:
            path = path.rpartition(".")[0]
        uncompared_modules.update(calls.get((root, path), [None]))
    return uncompared_modules
