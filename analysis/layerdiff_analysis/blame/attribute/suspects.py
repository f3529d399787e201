"""From the nodes that add error to the modules at fault."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.blame.attribute.loops import steps_before_feedback
from layerdiff_analysis.blame.attribute.offsetting import offsetting_parents
from layerdiff_analysis.blame.attribute.repeats import later_layers
from layerdiff_analysis.blame.detect.detector import Detector, NodeScore
from layerdiff_analysis.blame.evidence import Evidence, Mark
from layerdiff_analysis.blame.floors import Floor, PassedRuns, UserLimits
from layerdiff_analysis.blame.noise import NoiseModel
from layerdiff_analysis.blame.observe.sums import Sums
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.measure.weights import WeightPair
from layerdiff_analysis.medians import finite_median
from layerdiff_analysis.read.sites import CallInfo
from layerdiff_core.events import Grafting


@dataclass(frozen=True, eq=False)
class BlameInput:
    nodes: list[MatchedTensor]
    evidence: Evidence
    weights: list[WeightPair]
    has_gradients: bool
    sums: Sums
    regrouped: set[CallInfo]  # calls whose children are not the same in both runs
    floor: Floor | PassedRuns | None
    limits: UserLimits
    false_alarm_rate: float
    grafting: Grafting | None  # with it, no module inherits another's fault


@dataclass(eq=False)
class Suspect:
    """One module's case."""

    call: CallInfo
    fault: NodeScore
    cause: str = "gain"  # or "weights", "limit", "integers", "unreduced", "repeat", "pooled"
    weights: list[WeightPair] = field(default_factory=list)
    limit: float | None = None
    unjudged: int = 0  # later layers that can be neither charged nor cleared


@dataclass(eq=False)
class Blame:
    detector: Detector
    suspects_found: list[Suspect] = field(default_factory=list)  # in order of execution
    bad_inputs: list[NodeScore] = field(default_factory=list)  # from outside all that was recorded
    scores: dict[MatchedTensor, NodeScore] = field(default_factory=dict)
    offsetting: set[CallInfo] = field(default_factory=set)
    weights: list[WeightPair] = field(default_factory=list)  # but for changes that are accepted
    is_loop: bool = False


def assign_blame(given: BlameInput, expected: Expected) -> Blame:
    blame = _blame(given, expected, after_fault=False)
    fed = [fault for fault in blame.bad_inputs if fault.node.site.call.parent is None]
    early = [steps_before_feedback(fault, given.evidence, expected.model) for fault in fed]
    if fed and not any(rows is None for rows in early):
        rows = np.logical_and.reduce(np.array(early))
        blame = _blame(
            given, Expected(given.nodes, given.evidence, expected.model, rows), after_fault=False
        )
        if not blame.suspects_found:
            blame = _blame(given, expected, after_fault=True)
        blame.bad_inputs, blame.is_loop = [], True
    return blame


def _blame(given: BlameInput, expected: Expected, after_fault: bool) -> Blame:
    detector = Detector(expected, given.floor, given.false_alarm_rate, not given.grafting)
    blame = Blame(detector, weights=given.weights)
    grafted = set(given.grafting.sites if given.grafting else ())
    blame.offsetting = offsetting_parents(expected, given.sums, given.regrouped, grafted)
    changed = _changed_weights(given)
    found: dict[str, Suspect] = {}
    for node in given.nodes:
        fault = detector.score(node, after_fault and not given.grafting)
        if fault is None:
            continue
        blame.scores[node] = fault
        if node.owner is None:
            if fault.strength > 1:
                blame.bad_inputs.append(fault)
                after_fault = True
            continue
        is_offset = fault.strength > 1 and _is_inside(node.owner, blame.offsetting)
        if is_offset or _is_accepted(given, node.owner):
            continue
        suspect = _charge(
            given, fault, node.owner, changed.get(node.owner.module, []), expected.model
        )
        limit = given.limits.of(node.owner)
        after_fault |= suspect is not None
        if limit is not None and not node.is_choice and (suspect or not found):
            suspect = _by_limit(given, fault, node.owner, suspect, limit, expected.model)
        if suspect:
            found.setdefault(suspect.call.label, suspect)
    if given.grafting or not after_fault:
        found = {suspect.call.label: suspect for suspect in _whole_role(given, blame)} | found
    if not given.grafting:
        _add_repeats(given, found, blame)

    last = next((node for node in reversed(given.nodes) if node.site.main), None)
    if last and last.match.placement == "partial" and not found:
        producer = _unreduced(given, last)
        everywhere = ~np.isnan(given.evidence.error[last.site.id])
        gains = np.zeros(len(everywhere), np.float32)
        found[producer.label] = Suspect(
            producer, NodeScore(last, everywhere, everywhere, gains, np.inf), "unreduced"
        )
    order = {node: number for number, node in enumerate(given.nodes)}
    ordered = sorted(found.values(), key=lambda suspect: order[suspect.fault.node])
    blame.suspects_found = _before_training_spreads_it(given, ordered)
    return blame


def _changed_weights(given: BlameInput) -> dict[str, list[WeightPair]]:
    """Group changed weights by the nearest compared module, whose own code reads them."""
    owners = {node.owner.module for node in given.nodes if node.owner}
    changed: dict[str, list[WeightPair]] = {}
    for pair in (pair for pair in given.weights if pair.differs):
        module = pair.module
        while module and module not in owners:
            module = module.rpartition(".")[0]
        changed.setdefault(module, []).append(pair)
    return changed


def _is_inside(call: CallInfo | None, parents: set[CallInfo]) -> bool:
    return call is not None and (call in parents or _is_inside(call.parent, parents))


def _is_accepted(given: BlameInput, call: CallInfo) -> bool:
    result = given.grafting.modules.get(call.label) if given.grafting else None
    return result is not None and result.accepted


def _whole_role(given: BlameInput, blame: Blame) -> list[Suspect]:
    """The first role whose layers are all a little worse than noise, though none stands out.

    On exact inputs every such role counts, but not its layers that add no error at all.
    """
    found, gains = [], blame.detector.expected.gain_medians
    model = blame.detector.expected.model
    for peers in blame.detector.priors.peers.values():
        free = [
            node
            for node in peers
            if node.owner and given.limits.of(node.owner) is None
            if not _is_accepted(given, node.owner)
        ]
        usable = len(free) >= model.least_peers and not _is_inside(free[0].owner, blame.offsetting)
        if usable and blame.detector.priors.role_strength(free) > 1:
            usual = np.median([gains[node.site.id] for node in free])
            least = max(usual / model.like_fault, 1) if given.grafting else 0
            found += [
                Suspect(node.owner, blame.scores[node], "pooled")
                for node in free
                if node.owner and gains[node.site.id] > least
            ]
            if not given.grafting:
                break
    return found


def _add_repeats(given: BlameInput, found: dict[str, Suspect], blame: Blame) -> None:
    firsts = {suspect.fault.node.role: suspect for suspect in reversed(found.values())}
    for first in firsts.values():
        if first.cause != "gain" or first.weights:
            continue
        after = given.nodes[given.nodes.index(first.fault.node) + 1 :]
        peers = [
            node
            for node in after
            if node.role == first.fault.node.role
            if node.owner and node.owner.label not in found and given.limits.of(node.owner) is None
        ]
        repeats, first.unjudged = later_layers(
            first.fault, peers, blame.scores, given.evidence, blame.detector.expected.model
        )
        for fault in repeats:
            assert fault.node.owner is not None
            found[fault.node.owner.label] = Suspect(fault.node.owner, fault, "repeat")


def _before_training_spreads_it(given: BlameInput, suspects_found: list[Suspect]) -> list[Suspect]:
    """Keep only the earliest faults of a training run, since they spoil all later passes."""
    backward = any(node.site.call.key.kind == "backward" for node in given.nodes)
    if not backward and not given.has_gradients:
        return suspects_found
    steps = given.evidence.token_pairs["step"]
    onsets = [
        (int(steps[c.fault.affected].min(initial=steps.max())), c.call.key.kind == "backward")
        for c in suspects_found
    ]
    return [
        each for each, onset in zip(suspects_found, onsets, strict=True) if onset == min(onsets)
    ]


def _charge(
    given: BlameInput,
    fault: NodeScore,
    owner: CallInfo,
    weights: list[WeightPair],
    model: NoiseModel,
) -> Suspect | None:
    node = fault.node
    if fault.strength <= 1:
        weights = [pair for pair in weights if pair.module == owner.module]
        if not weights or node.is_choice or not _weights_show(given, fault, weights, model):
            return None
        fault.affected = fault.judged
        return Suspect(owner, fault, "weights", weights)
    replicas_differ = given.evidence.has(Mark.REPLICAS_DIFFER, node.site.id)[fault.affected]
    integers_differ = given.evidence.has(Mark.INTEGERS_DIFFER, node.site.id)[fault.affected]
    partial = [source for source in node.sources if source.match.placement == "partial"]
    reduced = node.match.placement == "replica" and not replicas_differ.any()
    if partial and not reduced and node.match.placement != "partial" and not weights:
        return Suspect(_unreduced(given, partial[-1]), fault, "unreduced")
    if owner.parent and integers_differ.mean() > 0.9:
        return Suspect(_maker_of_integers(given, node) or owner.parent, fault, "integers")
    return Suspect(owner, fault, "gain", weights)


def _maker_of_integers(given: BlameInput, reader: MatchedTensor) -> CallInfo | None:
    """Wrong ids are the fault of the code that made them. None if they came from outside."""
    errors = given.evidence.error
    wrong = next(n for n in reader.sources if n.is_choice and (errors[n.site.id] > 0).any())
    return next(
        node.owner
        for node in given.nodes
        if node.site is wrong.site or node.site in wrong.site.twins
    )


def _weights_show(
    given: BlameInput, fault: NodeScore, weights: list[WeightPair], model: NoiseModel
) -> bool:
    """Whether changed weights reach the output. Scratch buffers and packed layouts do not."""
    at = fault.node.site.id
    error = finite_median(given.evidence.own[at][fault.judged]) or 0.0
    for pair in weights:
        rearranged = np.isclose(
            pair.candidate.norm, pair.baseline.norm, rtol=2 * fault.node.unit_roundoff
        )
        large = (pair.rel_l2 or 0) > 0.5
        is_changed_matrix = len(pair.candidate.shape) > 1 and not (rearranged and large)
        if is_changed_matrix and error > (pair.rel_l2 or 0) / model.weights_show:
            return True
    return fault.strength > 0.5 or any(error > (pair.rel_l2 or 1) / 2 for pair in weights)


def _by_limit(
    given: BlameInput,
    fault: NodeScore,
    owner: CallInfo,
    suspect: Suspect | None,
    limit: float,
    model: NoiseModel,
) -> Suspect | None:
    """Apply a user's limit in place of the model's. Inherited error never counts against it."""
    evidence, at = given.evidence, fault.node.site.id
    own = evidence.own[at]
    if suspect:
        if np.median(own[fault.affected]) > limit:
            return suspect
        # The usual row keeps to the limit. That does not excuse a few rows that are far beyond it.
        far = fault.affected & (own > model.far_over_limit * np.fmax(limit, evidence.inherited[at]))
        if not far.any():
            return None
        fault.affected = far
        return suspect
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
