"""From the nodes that add error to the modules at fault."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.align.module_names import role
from layerdiff_server.analysis.blame.accepted import NoiseProfile, UserLimits
from layerdiff_server.analysis.blame.evidence import Evidence, Mark
from layerdiff_server.analysis.blame.judge import Judge, NodeScore
from layerdiff_server.analysis.blame.repeats import is_topped_up, suspects
from layerdiff_server.analysis.measure.weights import WeightPair
from layerdiff_server.analysis.medians import finite_median
from layerdiff_server.analysis.read.sites import CallInfo


@dataclass(frozen=True, eq=False)
class BlameInput:
    nodes: list[MatchedTensor]
    evidence: Evidence
    weights: list[WeightPair]
    has_gradients: bool


@dataclass(eq=False)
class Suspect:
    """One module's case."""

    call: CallInfo
    fault: NodeScore
    cause: str = "gain"  # or "weights", "limit", "integers", "unreduced", "repeat"
    weights: list[WeightPair] = field(default_factory=list)
    limit: float | None = None
    may_repeat: bool = False  # later layers can be neither charged nor cleared


@dataclass(eq=False)
class Blame:
    suspects_found: list[Suspect]  # in order of execution
    bad_inputs: list[NodeScore]  # error that arrived from outside all that was recorded


def assign_blame(given: BlameInput, profile: NoiseProfile | None, limits: UserLimits) -> Blame:
    judge = Judge(given.evidence)
    changed: dict[str, list[WeightPair]] = {}
    for pair in given.weights:
        if pair.differs:
            changed.setdefault(pair.module, []).append(pair)
    suspects_found: dict[str, Suspect] = {}
    bad_inputs = []
    weighed: dict[MatchedTensor, NodeScore] = {}
    after_fault = False
    for node in given.nodes:
        noise = profile.at(node) if profile else None
        fault = judge.weigh(node, after_fault, noise)
        if fault is None:
            continue
        weighed[node] = fault
        if node.owner is None:
            if fault.strength > 1:
                bad_inputs.append(fault)
                after_fault = True
            continue
        suspect = _charge(given, fault, node.owner, changed.get(node.owner.module, []))
        limit = limits.of(node.owner.module, node.owner.cls)
        after_fault |= suspect is not None
        if limit is not None and not node.is_decision:
            suspect = _by_limit(given, fault, node.owner, suspect, limit)
        if suspect:
            suspects_found.setdefault(suspect.call.label, suspect)
    _add_repeats(given, suspects_found, weighed, limits)
    last = next((node for node in reversed(given.nodes) if node.site.main), None)
    if last and last.match.placement == "partial" and not suspects_found:
        producer = _unreduced(given, last)
        everywhere = ~np.isnan(given.evidence.error[last.site.id])
        fault = NodeScore(
            last, everywhere, everywhere, np.zeros(len(everywhere), np.float32), np.inf
        )
        suspects_found[producer.label] = Suspect(producer, fault, "unreduced")
    order = {node: number for number, node in enumerate(given.nodes)}
    ordered = sorted(suspects_found.values(), key=lambda suspect: order[suspect.fault.node])
    return Blame(_before_training_spreads_it(given, ordered), bad_inputs)


def _add_repeats(
    given: BlameInput,
    suspects_found: dict[str, Suspect],
    weighed: dict[MatchedTensor, NodeScore],
    limits: UserLimits,
) -> None:
    firsts = {role(label): suspect for label, suspect in reversed(suspects_found.items())}
    for first in firsts.values():
        if first.cause != "gain" or first.weights:
            continue
        later = suspects(first.fault, weighed, given.evidence)
        repeats = bool(later) and is_topped_up(first.fault, later[0], given.evidence)
        for fault in later:
            owner = fault.node.owner
            if (
                owner
                and owner.label not in suspects_found
                and limits.of(owner.module, owner.cls) is None
            ):
                if repeats:
                    suspects_found[owner.label] = Suspect(owner, fault, "repeat")
                else:
                    first.may_repeat = True


def _before_training_spreads_it(given: BlameInput, suspects_found: list[Suspect]) -> list[Suspect]:
    """A forward fault spoils the backward pass, and either spoils the next step's weights."""
    backward = any(node.site.call.key.kind == "backward" for node in given.nodes)
    if not backward and not given.has_gradients:
        return suspects_found
    steps = given.evidence.token_pairs["step"]
    onsets = [
        (int(steps[c.fault.affected].min(initial=steps.max())), c.call.key.kind == "backward")
        for c in suspects_found
    ]
    return [
        suspect
        for suspect, onset in zip(suspects_found, onsets, strict=True)
        if onset == min(onsets)
    ]


def _charge(
    given: BlameInput, fault: NodeScore, owner: CallInfo, weights: list[WeightPair]
) -> Suspect | None:
    node, evidence = fault.node, given.evidence
    at = node.site.id
    if fault.strength <= 1:
        if not weights or node.is_decision or not _weights_show(given, fault, weights):
            return None
        fault.affected = fault.judged
        return Suspect(owner, fault, "weights", weights)
    marks = evidence.marks[at][fault.affected]
    partial = [source for source in node.sources if source.match.placement == "partial"]
    reduced = node.match.placement == "replica" and not (marks & int(Mark.REPLICAS_DIFFER)).any()
    if partial and not reduced and node.match.placement != "partial" and not weights:
        return Suspect(_unreduced(given, partial[-1]), fault, "unreduced")
    if owner.parent and np.mean((marks & int(Mark.INTEGERS_DIFFER)) != 0) > 0.9:
        return Suspect(owner.parent, fault, "integers")
    return Suspect(owner, fault, "gain", weights)


def _weights_show(given: BlameInput, fault: NodeScore, weights: list[WeightPair]) -> bool:
    """Whether changed weights reach the output. Scratch buffers and packed layouts do not."""
    at = fault.node.site.id
    error = finite_median(given.evidence.own[at][fault.judged]) or 0.0
    for pair in weights:
        rearranged = np.isclose(
            pair.candidate.norm, pair.baseline.norm, rtol=2 * fault.node.unit_roundoff
        )
        large = (pair.rel_l2 or 0) > 0.5
        if (
            len(pair.candidate.shape) > 1
            and not (rearranged and large)
            and error > (pair.rel_l2 or 0) / 8
        ):
            return True
    return fault.strength > 0.5 or any(error > (pair.rel_l2 or 1) / 2 for pair in weights)


def _by_limit(
    given: BlameInput, fault: NodeScore, owner: CallInfo, suspect: Suspect | None, limit: float
) -> Suspect | None:
    """A user's limit decides alone, both ways, but never charges a module for what it inherits."""
    evidence, at = given.evidence, fault.node.site.id
    own = evidence.own[at]
    if suspect:
        return suspect if np.median(own[fault.affected]) > limit else None
    inherited = finite_median(evidence.inherited[at][fault.judged]) or 0.0
    if (finite_median(own[fault.judged]) or 0.0) > limit >= inherited:
        fault.affected = fault.judged & (own > limit)
        return Suspect(owner, fault, "limit", limit=limit)
    return None


def _unreduced(given: BlameInput, partial: MatchedTensor) -> CallInfo:
    """Of the modules that hand on a partial sum, the one whose peers in other layers reduce it."""
    holders = [n for n in given.nodes if n.site.is_output and n.site in partial.site.twins]
    reducing = Counter(
        role(n.site.call.label)
        for n in given.nodes
        if n.site.main and n.match.placement == "replica"
    )
    holders = holders or [partial]
    return next((n for n in holders if reducing[role(n.site.call.label)]), holders[0]).site.call
