"""From the nodes that add error to the modules at fault."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from layerdiff_server.analysis.alignment import Alignment
from layerdiff_server.analysis.evidence import Mark
from layerdiff_server.analysis.graph import Node
from layerdiff_server.analysis.judge import Fault, Judge
from layerdiff_server.analysis.limits import UserLimits, Yardstick, finite_median
from layerdiff_server.analysis.names import role
from layerdiff_server.analysis.repeats import is_topped_up, suspects
from layerdiff_server.analysis.sites import CallInfo
from layerdiff_server.analysis.weights import WeightPair


@dataclass(eq=False)
class Charge:
    """One module's case."""

    call: CallInfo
    fault: Fault
    cause: str = "gain"  # or "weights", "limit", "integers", "unreduced", "repeat"
    weights: list[WeightPair] = field(default_factory=list)
    limit: float | None = None
    may_repeat: bool = False  # later layers can be neither charged nor cleared


@dataclass(eq=False)
class Blame:
    charges: list[Charge]  # in order of execution
    bad_inputs: list[Fault]  # error that arrived from outside all that was recorded


def assign_blame(
    alignment: Alignment, weights: list[WeightPair], yardstick: Yardstick | None, limits: UserLimits
) -> Blame:
    judge = Judge(alignment.evidence)
    changed: dict[str, list[WeightPair]] = {}
    for pair in weights:
        if pair.differs:
            changed.setdefault(pair.module, []).append(pair)
    charges: dict[str, Charge] = {}
    bad_inputs = []
    weighed: dict[Node, Fault] = {}
    disturbed = False
    for node in alignment.nodes:
        noise = yardstick.at(node) if yardstick else None
        fault = judge.weigh(node, disturbed, noise)
        if fault is None:
            continue
        weighed[node] = fault
        if node.owner is None:
            if fault.strength > 1:
                bad_inputs.append(fault)
                disturbed = True
            continue
        charge = _charge(alignment, fault, node.owner, changed.get(node.owner.module, []))
        limit = limits.of(node.owner.module, node.owner.cls)
        disturbed |= charge is not None
        if limit is not None and not node.is_decision:
            charge = _by_limit(alignment, fault, node.owner, charge, limit)
        if charge:
            charges.setdefault(charge.call.label, charge)
    _add_repeats(alignment, charges, weighed, limits)
    last = next((node for node in reversed(alignment.nodes) if node.site.main), None)
    if last and last.match.placement == "partial" and not charges:
        maker = _unreduced(alignment, last)
        everywhere = ~np.isnan(alignment.evidence.error[last.site.id])
        fault = Fault(last, everywhere, everywhere, np.zeros(len(everywhere), np.float32), np.inf)
        charges[maker.label] = Charge(maker, fault, "unreduced")
    order = {node: number for number, node in enumerate(alignment.nodes)}
    ordered = sorted(charges.values(), key=lambda charge: order[charge.fault.node])
    return Blame(_before_training_spreads_it(alignment, ordered), bad_inputs)


def _add_repeats(
    alignment: Alignment, charges: dict[str, Charge], weighed: dict[Node, Fault], limits: UserLimits
) -> None:
    firsts = {role(label): charge for label, charge in reversed(charges.items())}
    for first in firsts.values():
        if first.cause != "gain" or first.weights:
            continue
        later = suspects(first.fault, weighed, alignment.evidence)
        repeats = bool(later) and is_topped_up(first.fault, later[0], alignment.evidence)
        for fault in later:
            owner = fault.node.owner
            if owner and owner.label not in charges and limits.of(owner.module, owner.cls) is None:
                if repeats:
                    charges[owner.label] = Charge(owner, fault, "repeat")
                else:
                    first.may_repeat = True


def _before_training_spreads_it(alignment: Alignment, charges: list[Charge]) -> list[Charge]:
    """A forward fault spoils the backward pass, and either spoils the next step's weights."""
    backward = any(node.site.call.key.kind == "backward" for node in alignment.nodes)
    if not backward and not alignment.candidate.has_gradients:
        return charges
    steps = alignment.evidence.columns["step"]
    onsets = [
        (int(steps[c.fault.affected].min(initial=steps.max())), c.call.key.kind == "backward")
        for c in charges
    ]
    return [charge for charge, onset in zip(charges, onsets, strict=True) if onset == min(onsets)]


def _charge(
    alignment: Alignment, fault: Fault, owner: CallInfo, weights: list[WeightPair]
) -> Charge | None:
    node, evidence = fault.node, alignment.evidence
    at = node.site.id
    if fault.strength <= 1:
        if not weights or node.is_decision or not _weights_show(alignment, fault, weights):
            return None
        fault.affected = fault.judged
        return Charge(owner, fault, "weights", weights)
    marks = evidence.marks[at][fault.affected]
    partial = [source for source in node.sources if source.match.placement == "partial"]
    reduced = node.match.placement == "replica" and not (marks & int(Mark.REPLICAS_DIFFER)).any()
    if partial and not reduced and node.match.placement != "partial" and not weights:
        return Charge(_unreduced(alignment, partial[-1]), fault, "unreduced")
    if owner.parent and np.mean((marks & int(Mark.INTEGERS_DIFFER)) != 0) > 0.9:
        return Charge(owner.parent, fault, "integers")
    return Charge(owner, fault, "gain", weights)


def _weights_show(alignment: Alignment, fault: Fault, weights: list[WeightPair]) -> bool:
    """Whether changed weights reach the output. Scratch buffers and packed layouts do not."""
    at = fault.node.site.id
    error = finite_median(alignment.evidence.own[at][fault.judged]) or 0.0
    for pair in weights:
        rearranged = np.isclose(pair.candidate.norm, pair.baseline.norm, rtol=2 * fault.node.step)
        large = (pair.rel_l2 or 0) > 0.5
        if (
            len(pair.candidate.shape) > 1
            and not (rearranged and large)
            and error > (pair.rel_l2 or 0) / 8
        ):
            return True
    return fault.strength > 0.5 or any(error > (pair.rel_l2 or 1) / 2 for pair in weights)


def _by_limit(
    alignment: Alignment, fault: Fault, owner: CallInfo, charge: Charge | None, limit: float
) -> Charge | None:
    """A user's limit decides alone, both ways, but never charges a module for what it inherits."""
    evidence, at = alignment.evidence, fault.node.site.id
    own = evidence.own[at]
    if charge:
        return charge if np.median(own[fault.affected]) > limit else None
    inherited = finite_median(evidence.inherited[at][fault.judged]) or 0.0
    if (finite_median(own[fault.judged]) or 0.0) > limit >= inherited:
        fault.affected = fault.judged & (own > limit)
        return Charge(owner, fault, "limit", limit=limit)
    return None


def _unreduced(alignment: Alignment, partial: Node) -> CallInfo:
    """Of the modules that hand on a partial sum, the one whose peers in other layers reduce it."""
    holders = [n for n in alignment.nodes if n.site.is_output and n.site in partial.site.twins]
    reducing = Counter(
        role(n.site.call.label)
        for n in alignment.nodes
        if n.site.main and n.match.placement == "replica"
    )
    holders = holders or [partial]
    return next((n for n in holders if reducing[role(n.site.call.label)]), holders[0]).site.call
