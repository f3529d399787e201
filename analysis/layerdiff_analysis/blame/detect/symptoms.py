"""Tests for faults that show in other ways than the size of their error."""

import math

import numpy as np

from layerdiff_analysis.blame.detect import tails
from layerdiff_analysis.blame.detect.case import Case, Detection
from layerdiff_analysis.blame.evidence import Mark
from layerdiff_analysis.medians import finite_median


def steady_gain(case: Case) -> Detection | None:
    """Rounding hardly moves a row's length, so a steady gain shows well below its level."""
    node, expected, at, judged = case.node, case.expected, case.at, case.judged
    model, evidence, shift = expected.model, expected.evidence, float(expected.shifts[at])
    if not abs(shift) > node.unit_roundoff or node.uncompared_modules:
        return None
    if math.isinf(scatter := expected.shift_error(node)):
        return None
    handed = [expected.shifts[n.site.id] for n in node.sources if n.site.is_float]
    inherited = finite_median(evidence.inherited[at][judged]) or 0.0
    if node.mixes_rows:  # Rows that all attend to one token share its error.
        inherited = model.steady_gain * (
            evidence.inherited[at][judged].max() if case.after_fault else inherited
        )
    inherited *= model.steady_after_fault if case.after_fault else model.steady_inherited
    moved = np.fmax.reduce(np.abs(handed), initial=case.measured.log_ratio if case.measured else 0)
    # A constant that is rounded, such as a scale, moves every row alike by up to one step.
    limit = max(model.steady_gain * moved, inherited, 2 * node.unit_roundoff)
    limit = math.hypot(limit, tails.deviations(case.chance) * scatter)
    return Detection(float(max(shift, -math.expm1(min(shift, 0))) / limit), judged)


def zeros(case: Case) -> Detection | None:
    """A matrix product is all zeros only if its input is, however wrong that input may be."""
    node, expected = case.node, case.expected
    if node.code_kind != "matrix" or not expected.evidence.has(Mark.ALL_ZERO, case.at).any():
        return None
    zero = np.isneginf(expected.evidence.log_ratio[[case.at, *(n.site.id for n in node.sources)]])
    is_wide = node.site.width >= expected.model.least_width
    from_nothing = (zero[0] & ~zero[1:].any(axis=0))[case.judged].all()
    return Detection(math.inf, case.judged) if is_wide and from_nothing else None


def broken_attention(case: Case) -> Detection | None:
    """Large scores excuse rounding, but not so much of it that the result is useless."""
    expected, model, at = case.expected, case.expected.model, case.at
    if case.after_fault or (case.measured and case.measured.is_accepted):
        return None
    site, own = case.node.site, expected.evidence.own[at]
    # Attention weights that are returned beside the result may be far off while the result is not.
    if (site.is_output and not site.main) or site.width < model.least_width:
        return None
    is_sharp = expected.evidence.has(Mark.SHARP, at)[case.judged].any()
    if not (is_sharp and (finite_median(own[case.judged]) or 0.0) > model.broken):
        return None
    return Detection(2.0, case.judged & (own > model.broken))


def flips(case: Case) -> Detection:
    """Near ties flip in proportion to the error in the scores. A broken router flips more."""
    model, evidence, at, judged = case.expected.model, case.expected.evidence, case.at, case.judged
    if (no_tie := judged & evidence.has(Mark.NO_TIE, at)).any():
        return Detection(1.0 + no_tie.sum(), no_tie)
    flipped = np.where(judged, evidence.own[at], 0)
    spread = model.flips_spread * (model.after_fault if case.after_fault else 1)
    usual = spread * float(np.nansum(evidence.floor[at][judged]))
    if case.measured is not None:
        usual = max(usual, 2 * case.measured.flips * judged.sum())
    # Flips come in bursts, since one near tie between groups of experts changes several picks.
    # The limit is a quantile of a Poisson count of such bursts.
    burst = max(float(flipped @ flipped / max(flipped.sum(), 1)), 1)
    z = tails.deviations(case.chance)
    limit = usual + z * (burst * usual) ** 0.5 + burst * (z * z + 2) / 6
    return Detection(float(flipped.sum()) / limit, flipped > 0)
