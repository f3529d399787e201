"""What a limit, a router flip, a noise run or an expected quantization does not excuse.

Each covers its own modules and tokens, errors up to its own size, and errors of its own shape.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.evidence import Mark
from layerdiff_analysis.blame.floors import UserLimits
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.measure.weights import WeightPair, pair_weights
from layerdiff_analysis.medians import finite_median, row_medians
from layerdiff_analysis.verdict.decision import doubt
from layerdiff_core.events import Grafting
from layerdiff_core.models.verdict import Reason
from layerdiff_core.render.numbers import error_percent

_LIKE_NOISE = 2.0  # an error may be this many times the one that was accepted
_LEAST_UNROUTED = 0.25  # the share of tokens that drift is measured on
_LEAST_GAIN = 0.02
_GAIN_IN_NOISE = 0.2  # of the noise run's error, that random error can turn into a steady gain
_GAIN_IN_FORMAT = 0.5  # and of a quantized module's own error


def unaccepted_weights(weights: list[WeightPair], noise: Compared | None) -> list[WeightPair]:
    """The changes of weights that are larger than the noise run's, or of another shape."""
    if noise is None:
        return weights
    alignment = noise.alignment
    accepted = {
        (pair.path, pair.rank): pair
        for pair in pair_weights(alignment.names, alignment.baseline, alignment.candidate)
    }

    def is_accepted(pair: WeightPair) -> bool:
        known = accepted.get((pair.path, pair.rank)) or accepted.get((pair.path, None))
        error = (known.rel_l2 or 0) if known else 0
        if known is None or (pair.rel_l2 or 0) > _LIKE_NOISE * error:
            return not pair.rel_l2 and pair.candidate.nonfinite <= pair.baseline.nonfinite
        # Rounding adds its error at right angles, so it hardly changes a weight's norm.
        by_chance = error * max(4 / math.sqrt(math.prod(pair.candidate.shape) or 1), 0.1)
        allowed = _LIKE_NOISE * abs(_growth(known)) + error**2 + by_chance
        return pair.rel_l2 is None or abs(_growth(pair)) <= allowed

    return [pair for pair in weights if not is_accepted(pair)]


def _growth(pair: WeightPair) -> float:
    return pair.candidate.norm / pair.baseline.norm - 1 if pair.baseline.norm else 0.0


def unexplained_drift(
    expected: Expected, limits: UserLimits, noise: Expected | None, is_loop: bool
) -> Reason | None:
    """Modules that each stay under their limit can still add up to more than rounding does."""
    evidence, nodes = expected.evidence, expected.nodes
    ids = [node.site.id for node in nodes]
    rerouted = np.logical_or.accumulate(evidence.marks[ids] & int(Mark.EXCUSED) != 0, axis=0)
    known = np.isfinite(evidence.error[ids]) & evidence.token_pairs["fair"]
    if (place := _place_of_drift(expected, known, rerouted)) is None:
        return None
    node, before, rows = nodes[place], nodes[: place + 1], known[place] & ~rerouted[place]
    if is_loop:  # later steps are fed the error of earlier ones
        rows &= evidence.token_pairs["step"] == evidence.token_pairs["step"][rows].min()
    error = finite_median(evidence.error[node.site.id][rows]) or 0.0
    floats = [each.site.id for each in before if not each.is_choice]
    rounding = float(np.linalg.norm(np.nan_to_num(row_medians(evidence.floor[floats]))))
    limited = np.array([_added_under_limit(expected, each, limits) for each in before])
    allowed = limited.sum() + math.hypot(
        expected.model.output_drift * math.hypot(rounding, float(np.linalg.norm(limited))),
        _LIKE_NOISE * _error_in_noise_run(node, noise),
        _LIKE_NOISE * _spread_by_flips(expected, before, rerouted[place], error),
    )
    if error <= allowed:
        return None
    is_last = not any(_is_wide(expected, each) for each in nodes[place + 1 :])
    return doubt(
        "drift",
        f"The output{'' if is_last else ' of ' + node.site.call.label} is about "
        f"{error_percent(error)} off. Rounding in all layers adds up to {error_percent(rounding)}, "
        f"and at most {error_percent(allowed)} can be explained. Many small faults do that, and so "
        "does a model that amplifies noise.",
        error=error,
        allowed=float(allowed),
    )


def _is_wide(expected: Expected, node: MatchedTensor) -> bool:
    return node.site.main and node.site.is_float and node.site.width >= expected.model.narrow


def _place_of_drift(
    expected: Expected, known: NDArray[np.bool_], rerouted: NDArray[np.bool_]
) -> int | None:
    """The output or, if too many tokens are rerouted by then, the last layer before they are."""
    nodes, counts = expected.nodes, known.sum(axis=1)
    outputs = [
        n for n, node in enumerate(nodes) if node.site.main and node.site.is_float and counts[n]
    ]
    if not outputs or not _is_wide(expected, nodes[outputs[-1]]):
        return None
    enough = (known & ~rerouted).sum(axis=1) >= _LEAST_UNROUTED * counts
    if enough[outputs[-1]]:
        return outputs[-1]
    sums = np.asarray(expected.is_sum.any(axis=1))
    usable = [n for n in outputs if enough[n] and _is_wide(expected, nodes[n])]
    # A branch's error says little of the output's, so a residual sum is preferred.
    return next(iter([n for n in usable if sums[nodes[n].site.id]][-1:] or usable[-1:]), None)


def _added_under_limit(expected: Expected, node: MatchedTensor, limits: UserLimits) -> float:
    """A limit excuses the error that its module did add, and no more than the limit."""
    if node.owner is None or node.is_choice:
        return 0.0
    if (limit := limits.of(node.owner)) is None:
        return 0.0
    at = node.site.id
    added = (expected.evidence.own[at] - expected.predicted[at])[expected.judged[at]]
    return min(max(finite_median(added) or 0.0, 0.0), limit)


def _error_in_noise_run(node: MatchedTensor, noise: Expected | None) -> float:
    if noise is None:
        return 0.0
    site = node.match.hypothesis.baseline[0]
    same = (n for n in noise.nodes if n.match.hypothesis.baseline[0] in (site, *site.twins))
    return max((float(np.nan_to_num(noise.error_medians[n.site.id])) for n in same), default=0.0)


def _spread_by_flips(
    expected: Expected, nodes: list[MatchedTensor], rerouted: NDArray[np.bool_], usual: float
) -> float:
    """What other tokens can inherit by attending to the rerouted ones."""
    if not rerouted.any():
        return 0.0
    errors = expected.evidence.error[[n.site.id for n in nodes if _is_wide(expected, n)]][::-1]
    last = errors[np.isfinite(errors).argmax(axis=0), np.arange(errors.shape[1])]
    beyond = np.where(rerouted & np.isfinite(last), np.fmax(last**2 - usual**2, 0), 0)
    return math.sqrt(float(beyond.mean()))


def gain_beyond_noise_run(expected: Expected, noise: Expected, limits: UserLimits) -> Reason | None:
    """The first module that scales its rows steadily, where the noise run's error is random."""
    theirs = {node.match.hypothesis.baseline[0]: node for node in noise.nodes if node.site.is_float}
    beyond: dict[MatchedTensor, float] = {}
    by_role: dict[tuple[str, bool, str], list[float]] = {}
    for other in theirs.values():
        by_role.setdefault(other.role, []).append(float(np.nan_to_num(noise.shifts[other.site.id])))
    for node in expected.nodes:
        shift = float(np.nan_to_num(expected.shifts[node.site.id]))
        known = theirs.get(node.match.hypothesis.baseline[0])
        accepted = float(np.nan_to_num(noise.shifts[known.site.id])) if known else 0.0
        beyond[node] = abs(shift - accepted)
        if known is None or node.owner is None or abs(shift) <= abs(accepted):
            continue
        if limits.of(node.owner) is not None:
            continue
        peers = by_role[known.role]
        inherited = sum(beyond.get(source, 0) for source in _largest(node, beyond))
        by_noise = max(
            _LEAST_GAIN,
            3 * math.sqrt(sum(each**2 for each in peers) / len(peers)),
            float(noise.error_medians[known.site.id]) * (1 if node.mixes_rows else _GAIN_IN_NOISE),
        )
        own = math.hypot(by_noise, _by_chance(expected, node))
        if beyond[node] > _LIKE_NOISE * inherited + own:
            return _steady_gain(node.owner.label, shift, "The noise run's error")
    return None


def _largest(node: MatchedTensor, shifts: dict[MatchedTensor, float]) -> list[MatchedTensor]:
    """A product of two tensors inherits the gains of both."""
    floats = [source for source in node.sources if source.site.is_float]
    return sorted(floats, key=lambda source: shifts.get(source, 0))[-2:]


def gains_beyond_format(expected: Expected, grafting: Grafting) -> Iterator[Reason]:
    """Quantized modules whose error is mostly a steady gain, which rounding does not make."""
    for node in expected.nodes:
        result = grafting.modules.get(node.owner.label) if node.owner else None
        if node.owner and result and result.accepted and result.format_error and node.site.main:
            shift, error = expected.shifts[node.site.id], expected.error_medians[node.site.id]
            if abs(shift) > max(_GAIN_IN_FORMAT * error, error**2) + _by_chance(expected, node):
                yield _steady_gain(node.owner.label, float(shift), "Its weights' format")


def _by_chance(expected: Expected, node: MatchedTensor) -> float:
    """How far the median of the rows' gains can stray: six standard errors."""
    return 6 * expected.shift_error(node)


def _steady_gain(module: str, shift: float, excuse: str) -> Reason:
    gain = math.exp(min(shift, 50))
    return doubt(
        "steady_gain",
        f"The rows of {module or 'the root module'} are steadily {gain:.3g} times the baseline's. "
        f"{excuse} explains random error of that size, but not a gain.",
        module=module,
        gain=gain,
    )
