"""Measured floors: what each tensor's error was in runs that are known to be good."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.medians import finite_median
from layerdiff_analysis.read.sites import CallInfo, TensorSite
from layerdiff_core.config.rules import Rules
from layerdiff_core.models.report import Report


@dataclass(frozen=True)
class MeasuredNoise:
    typical: float  # the median row's error
    gain: float  # that over its prediction
    is_accepted: bool = False  # by the user, so it may also raise a limit
    excess: float = 0.0  # the error that the prediction leaves unexplained
    worst: float = 0.0
    log_ratio: float = 0.0
    flips: float = 0.0  # of a choice, for each token


class Floor:
    """A noise run's errors, by the baseline's sites, which both runs share."""

    def __init__(self, expected: Expected) -> None:
        self._by_site: dict[TensorSite, MeasuredNoise] = {}
        evidence = expected.evidence
        for node in expected.nodes:
            at = node.site.id
            errors = evidence.error[at][np.isfinite(evidence.error[at])]
            if len(errors):
                gain = expected.median_gain(node) or 1.0
                own = finite_median(evidence.own[at]) or 0.0
                self._by_site[node.match.hypothesis.baseline[0]] = MeasuredNoise(
                    typical=float(np.median(errors)),
                    gain=gain,
                    is_accepted=True,
                    excess=own * max(1 - gain**-2, 0) ** 0.5,
                    worst=float(errors.max()),
                    log_ratio=abs(finite_median(evidence.log_ratio[at]) or 0),
                    flips=float(np.nansum(evidence.own[at])) / len(errors) * node.is_choice,
                )

    def at(self, node: MatchedTensor) -> MeasuredNoise | None:
        return self._by_site.get(node.match.hypothesis.baseline[0])


class PassedRuns:
    """The reports of runs that passed against the same baseline. They only ever lower a limit."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self._by_module: dict[str, list[MeasuredNoise]] = {}
        for layer in (layer for report in reports for layer in report.layers):
            if layer.gain and layer.median_row_rel_l2:
                measured = MeasuredNoise(layer.median_row_rel_l2, layer.gain)
                self._by_module.setdefault(layer.module, []).append(measured)

    def at(self, node: MatchedTensor) -> MeasuredNoise | None:
        is_result = node.site.main and node.from_leaf
        known = self._by_module.get(node.site.call.label) if is_result else None
        return max(known, key=lambda measured: measured.gain) if known else None


class UserLimits:
    def __init__(self, limits: Mapping[str, float]) -> None:
        self._limits = [(Rules.parse(rule), limit) for rule, limit in limits.items()]

    def of(self, call: CallInfo) -> float | None:
        """The last rule that matches wins."""
        name = call.module, call.cls
        return next((v for rules, v in reversed(self._limits) if rules.matches(*name)), None)
