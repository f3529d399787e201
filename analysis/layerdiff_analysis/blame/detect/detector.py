"""Runs the tests on one node at a time, with the comparison's false alarms shared among them."""

import math
from dataclasses import dataclass

import numpy as np

from layerdiff_analysis.align.blocks import Flags
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.detect import symptoms, tails
from layerdiff_analysis.blame.detect.case import Case
from layerdiff_analysis.blame.detect.excess import Excess, Values
from layerdiff_analysis.blame.detect.priors import Prior, Priors
from layerdiff_analysis.blame.floors import Floor, PassedRuns
from layerdiff_analysis.blame.noise import FALSE_ALARM_RATE
from layerdiff_analysis.blame.predict.expected import Expected


@dataclass(eq=False)
class NodeScore:
    node: MatchedTensor
    affected: Flags
    judged: Flags
    gains: Values
    strength: float  # of the first test that failed, or else of the nearest
    smallest: float = math.inf  # the least error that it could add to every row and be seen


class Detector:
    def __init__(
        self,
        expected: Expected,
        floor: Floor | PassedRuns | None = None,
        rate: float = FALSE_ALARM_RATE,
        trusts_peers: bool = True,
    ) -> None:
        self.expected, self.rate, model = expected, rate, expected.model
        has_rows = np.asarray(expected.judged.any(axis=1))
        tests = max(int(has_rows.sum()), 1) * model.tests_per_tensor
        choices = max(int(has_rows[[n.site.id for n in expected.nodes if n.is_choice]].sum()), 1)
        self._chance = rate * (1 - model.choices_share) / tests
        self._choice_chance = rate * model.choices_share / choices
        self._deviations = tails.deviations(self._chance)
        self.priors = Priors(expected, floor, self._deviations, trusts_peers)
        self._has_rows = has_rows.tolist()

    def score(self, node: MatchedTensor, after_fault: bool = False) -> NodeScore | None:
        """None if none of the node's rows can be judged."""
        at, expected, evidence = node.site.id, self.expected, self.expected.evidence
        if not self._has_rows[at]:
            return None
        own, judged, measured = evidence.own[at], expected.judged[at], self.priors.measured(node)
        if node.is_choice:
            case = Case(node, expected, Prior(0, 0), measured, self._choice_chance, after_fault)
            strength, rows = symptoms.flips(case)
            gains = np.where(judged, own / np.fmax(evidence.floor[at], 1e-3), 0)
            return NodeScore(node, rows, judged, gains, strength)
        if np.isinf(expected.peaks[at]):
            return NodeScore(node, judged & np.isinf(own), judged, own, np.inf)
        case = Case(node, expected, self.priors.of(node), measured, self._chance, after_fault)
        score = NodeScore(node, judged, judged, expected.gains[at], 0.0, self._smallest(case))
        # Skip the row tests if the largest gain is below the lowest possible limit.
        lowest = min(case.prior.centre, 0) + self._deviations * expected.model.rounding
        if expected.peaks[at] > math.exp(lowest):
            with np.errstate(all="ignore"):
                excess = Excess(case)
                score.gains, (score.strength, score.affected) = excess.gains, excess.detect()
        for test in (symptoms.steady_gain, symptoms.zeros, symptoms.broken_attention):
            if score.strength <= 1 and (found := test(case)) and found.strength > score.strength:
                score.strength, score.affected = found
        return score

    def _smallest(self, case: Case) -> float:
        prior, widened = case.prior, self.expected.model.after_fault if case.after_fault else 1
        limit = math.exp(prior.centre + self._deviations * prior.spread * widened)
        usual = float(self.expected.predicted_medians[case.at])
        return usual * math.sqrt(max(limit**2 - math.exp(2 * prior.centre), 0))
