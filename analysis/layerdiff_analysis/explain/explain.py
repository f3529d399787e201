"""Each culprit's case in plain words."""

import numpy as np

from layerdiff_analysis.blame.attribute.suspects import Suspect
from layerdiff_analysis.blame.detect.excess import Values
from layerdiff_analysis.blame.evidence import Mark
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.explain.differences import changed_attributes
from layerdiff_analysis.explain.gaps import modules_in_gap
from layerdiff_analysis.medians import finite_median
from layerdiff_core.models.report import Culprit
from layerdiff_core.numerics.rounding import FLOAT32_ROUNDOFF
from layerdiff_core.render.numbers import counted, error_percent

_INFERRED = (
    "It inherits too much error to be judged alone, but the pattern across layers says that the "
    "first layer's fault repeats here."
)
_POOLED = "No layer stands out alone, but together they add more error than noise explains."
_AFTER_GAP = "It reads earlier rows that were not compared, so the fault could be in those."

Sign = tuple[str, str]  # its name and its sentence


def culprit_of(suspect: Suspect, compared: Compared) -> Culprit:
    evidence, fault = compared.evidence, suspect.fault
    at, affected = fault.node.site.id, fault.affected
    error = finite_median(evidence.own[at][affected])
    gain = finite_median(fault.gains[affected]) if suspect.cause != "unreduced" else None
    rank = _rank(suspect, compared)
    context = ", ".join(f"{key}={value}" for key, value in suspect.call.key.context)
    signs = [
        *([("inferred_repeat", _INFERRED)] if suspect.cause == "repeat" else []),
        *_nature(suspect, compared),
        *([("context", f"It is the dump with {context}.")] if context else []),
        *_extent(suspect, compared),
        *([("one_rank", f"Only on rank {rank}.")] if rank is not None else []),
        *_weights(suspect),
        *_attributes(suspect, compared),
        *([("pooled", _POOLED)] if suspect.cause == "pooled" else []),
        *_unjudged(suspect),
    ]
    others = _others(suspect, compared)
    sentences = [
        _headline(suspect, error, gain, compared),
        *(sentence for _, sentence in signs),
        f"The fault could also be in {_listed(others)}, which ran uncompared just before."
        if others
        else _caveat(suspect, compared),
    ]
    label = suspect.call.label
    is_operator = suspect.call.key.kind == "operator" and ":" in label
    positions = evidence.token_pairs["position"][affected]
    return Culprit(
        module=label.rpartition(":")[0] if is_operator else label,
        cls=suspect.call.cls,
        first_position=int(positions.min()) if len(positions) else None,
        explanation=" ".join(filter(None, sentences)),
        signs=[name for name, _ in signs],
        rel_l2=None if fault.node.is_choice else error,
        gain=gain or None,
        tokens_affected=int(affected.sum()),
        suspects=others,
        rank=rank,
    )


def _headline(suspect: Suspect, error: float | None, gain: float | None, compared: Compared) -> str:
    site, call = suspect.fault.node.site, suspect.call
    if suspect.cause == "unreduced":
        return "Its output stays a partial sum on each rank: an all-reduce is missing."
    if suspect.cause == "integers":
        shifts = compared.observer.shifts
        shift = next((shifts[n.site] for n in suspect.fault.node.sources if n.site in shifts), None)
        how = "such as positions" if shift is None else f"positions shifted by {shift:+g}"
        return f"It gives {site.call.label} other integers than the baseline does: {how}."
    if suspect.fault.node.is_choice:
        if compared.evidence.has(Mark.NO_TIE, site.id).any():
            return (
                "It does not pick the best of its own scores, as the baseline does, and no near "
                "tie explains that."
            )
        return "It chooses differently far more often than near ties explain."
    if site.call is not call:
        place = "output" if site.is_output else "input"
        subject = f"Its own code adds error: the {place} of {site.call.label} is"
    elif call.key.kind == "operator":
        subject = f"The result of its {call.cls} operator is"
    else:
        subject = "Its own code adds error: its output is" if call.children else "Its output is"
    if error is None:
        return ""
    bound = "at least" if suspect.fault.node.match.blocks[0].statistics_only else "about"
    sentence = f"{subject} {bound} {error_percent(error)} off"
    if suspect.limit is not None:
        return f"{sentence}, over its limit of {error_percent(suspect.limit)}."
    if gain and gain >= 2:
        return f"{sentence}, {gain:,.0f} times what its inputs and rounding explain."
    return sentence + "."


def _nature(suspect: Suspect, compared: Compared) -> list[Sign]:
    evidence, fault = compared.evidence, suspect.fault
    at, affected = fault.node.site.id, fault.affected
    if suspect.cause in ("unreduced", "integers") or fault.node.is_choice:
        return [({"unreduced": "missing_all_reduce"}.get(suspect.cause, "other_choices"), "")]
    error, ratios = finite_median(evidence.own[at][affected]), evidence.log_ratio[at][affected]
    signs = []
    if np.isinf(evidence.own[at][affected]).any():
        signs.append(("nonfinite", "The first NaN or Inf appears here, from finite inputs."))
    elif evidence.has(Mark.ALL_ZERO, at)[affected].mean() > 0.9:
        signs.append(("all_zero", "The output is all zeros."))
    elif fault.node.match.blocks[0].statistics_only:
        if shift := finite_median(ratios):
            signs.append(("norm_ratio", f"Its norm is {np.exp(shift):.2f} times the baseline's."))
    elif (ratio := _constant_gain(ratios, error)) is not None:
        digits = 2 if abs(ratio - 1) >= 0.015 else 4
        signs.append(("constant_gain", f"It has a constant gain of {ratio:.{digits}f}."))
    # A norm's rows keep their length whatever the fault is.
    elif fault.node.code_kind != "scaling" and _keeps_its_length(ratios, error or 0.0):
        words = "Its rows keep their length, as when heads or channels are permuted or rotated."
        signs.append(("same_length", words))
    elif offsets := compared.observer.offsets.get(fault.node.site):
        total, squares, count = offsets
        if count >= 4 and total @ total > 0.8 * squares * count:
            signs.append(("constant_offset", "It adds the same offset on every token."))
    shifts = compared.observer.shifts.items()
    if shift := next((by for site, by in shifts if site.call.parent is suspect.call), None):
        words = f"Positions are shifted by {shift:+g} in some requests."
        signs.append(("shifted_positions", words))
    if evidence.has(Mark.SHARP, at)[affected].any() and fault.node.unit_roundoff > FLOAT32_ROUNDOFF:
        advice = "Its scores are so large that rounding may be the cause: try float32 here."
        signs.append(("large_scores", advice))
    if evidence.has(Mark.REPLICAS_DIFFER, at)[affected].any():
        signs.append(("replicas_disagree", "Its replicas disagree across ranks."))
    return signs


def _keeps_its_length(ratios: Values, error: float) -> bool:
    """`ratios` are the logarithms of the wrong rows' lengths over the baseline's."""
    moved = finite_median(np.abs(ratios))
    return len(ratios) >= 4 and moved is not None and error > 0.3 and moved < error / 400


def _constant_gain(ratios: Values, error: float | None) -> float | None:
    shift = finite_median(ratios)
    if not shift or not error or (finite_median(np.abs(ratios - shift)) or 0) > 0.2 * abs(shift):
        return None
    ratio = float(np.exp(shift))
    return ratio if abs(ratio - 1) > 0.7 * error else None


def _extent(suspect: Suspect, compared: Compared) -> list[Sign]:
    token_pairs, fault = compared.evidence.token_pairs, suspect.fault
    affected, spared = fault.affected, fault.judged & ~fault.affected
    count, total = int(affected.sum()), int(fault.judged.sum())
    positions, decode = token_pairs["position"], token_pairs["decode"]
    spares_decode = decode[spared].any() and not decode[affected].any()
    if not count or (count >= 0.9 * total and not spares_decode):
        return []
    first = int(positions[affected].min())
    later = fault.judged & (positions >= first)
    if count == 1:
        return [("one_token", f"Only one token is affected, at position {first}.")]
    if (expert := _shared_choice(suspect, compared)) is not None:
        return [("one_expert", f"Only the tokens sent to expert {expert} are affected.")]
    if decode[affected].all() and not decode[spared].all():
        return [("decode_only", f"It is decode only, from position {first}: prefill is right.")]
    if spares_decode and count >= 0.8 * (fault.judged & ~decode).sum():
        return [("prefill_only", "It is prefill only: decode is right.")]
    if first > 2 and count >= 0.8 * later.sum():
        return [("from_position", f"It is wrong from position {first} on.")]
    requests = token_pairs["request"]
    if len(set(requests[affected])) == 1 < len(set(requests[fault.judged & ~decode])):
        return [("one_sequence", f"Only one sequence is affected, in {count} tokens.")]
    return [("some_tokens", f"It stands out in {count} of {total} tokens.")]


def _shared_choice(suspect: Suspect, compared: Compared) -> int | None:
    """Find an expert that all the affected tokens were sent to, and few of the others."""
    fault, known = suspect.fault, compared.evidence.choices
    for source in fault.node.sources:
        sites = (*source.site.twins, source.site)
        choices = next((known[site.id] for site in sites if site.id in known), None)
        if choices is None:
            continue
        first = choices[fault.affected][0]
        shares = [
            (chose[fault.affected].sum() / chose[fault.judged].sum(), int(expert))
            for expert in first[~np.isnan(first)]
            if (chose := (choices == expert).any(axis=1))[fault.affected].all()
        ]
        if shares and max(shares)[0] >= 0.4:
            return max(shares)[1]
    return None


def _rank(suspect: Suspect, compared: Compared) -> int | None:
    if len(compared.alignment.candidate.ranks) == 1 or suspect.cause == "unreduced":
        return None
    by_weight = {pair.rank for pair in suspect.weights}
    if len(by_weight) == 1:
        return by_weight.pop()
    ranks = compared.evidence.rank[suspect.fault.node.site.id][suspect.fault.affected]
    values, counts = np.unique(ranks, return_counts=True)
    if len(ranks) and counts.max() >= 0.85 * len(ranks) and values[counts.argmax()] >= 0:
        return int(values[counts.argmax()])
    return None


def _weights(suspect: Suspect) -> list[Sign]:
    parts = dict.fromkeys(
        pair.path.removeprefix(suspect.call.module).lstrip(".")
        + (f" by about {error_percent(pair.rel_l2)}" if pair.rel_l2 else "")
        for pair in suspect.weights
    )
    return [("weights_differ", f"Its weights differ: {', '.join(parts)}.")] if parts else []


def _attributes(suspect: Suspect, compared: Compared) -> list[Sign]:
    call, signs = suspect.call, []
    changed = changed_attributes(compared.alignment, call.key.root, call.module)
    if changed:
        told = (f"{name} is {ours!r}, and was {theirs!r}" for name, theirs, ours in changed[:3])
        signs.append(("attributes_differ", f"Its {'; '.join(told)}."))
    during = compared.alignment.candidate.changed_weights.get(call.key.root, {})
    for path, step in during.items():
        if path.rpartition(".")[0] == call.module:
            name = path.rpartition(".")[2]
            signs.append(("weights_changed", f"Its {name} changed during the run, by step {step}."))
            break
    return signs


def _unjudged(suspect: Suspect) -> list[Sign]:
    layers = counted(suspect.unjudged, "later layer")
    words = (
        f"{layers} cannot be judged, for the error inherited from here. The fault may repeat there."
    )
    return [("may_repeat", words)] if suspect.unjudged else []


def _others(suspect: Suspect, compared: Compared) -> list[str]:
    """Weights that differ settle which module it is."""
    node = suspect.fault.node
    if suspect.weights or not (node.uncompared_modules or not suspect.call.inputs):
        return []
    return [name for name in modules_in_gap(node, compared.alignment) if name != suspect.call.label]


def _listed(names: list[str]) -> str:
    shown = names if len(names) <= 5 else [*names[:4], f"{len(names) - 4} more"]
    return " or ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _caveat(suspect: Suspect, compared: Compared) -> str:
    node = suspect.fault.node
    if suspect.cause != "gain" or suspect.weights:
        return ""
    if not node.uncompared_modules:
        is_sum = compared.evidence.has(Mark.SUM, node.site.id).any()
        has_gap = compared.evidence.token_pairs["after_gap"].any()
        return _AFTER_GAP if node.mixes_rows and has_gap and not is_sum else ""
    if not (suspect.call.inputs or suspect.call.children):
        return "Its inputs were not recorded, so the fault may lie just before it."
    return "The fault may be in a module inside it that was not compared."
