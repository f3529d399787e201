"""The error that is accepted at each site: from a known-good run, and from the user's limits."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from layerdiff_core.rules import Rules
from layerdiff_server.analysis.align.graph import MatchedTensor
from layerdiff_server.analysis.blame.evidence import Evidence
from layerdiff_server.analysis.medians import finite_median
from layerdiff_server.analysis.read.sites import TensorSite
from layerdiff_server.analysis.rounding import FLOAT32_ROUNDOFF


@dataclass(frozen=True)
class MeasuredNoise:
    typical: float  # the median row's error
    worst: float
    own: float  # the median row's error of its own making
    gain: float
    log_ratio: float


class NoiseProfile:
    """A known-good run's errors, found by the baseline's sites, which both runs share."""

    def __init__(self, nodes: list[MatchedTensor], evidence: Evidence) -> None:
        self._by_site: dict[TensorSite, MeasuredNoise] = {}
        gains = evidence.gains()
        for node in nodes:
            at = node.site.id
            errors = evidence.error[at][np.isfinite(evidence.error[at])]
            if len(errors):
                self._by_site[node.match.hypothesis.baseline[0]] = MeasuredNoise(
                    typical=max(float(np.median(errors)), FLOAT32_ROUNDOFF),
                    worst=float(errors.max()),
                    own=max(finite_median(evidence.own[at]) or 0, FLOAT32_ROUNDOFF),
                    gain=finite_median(gains[at]) or 1.0,
                    log_ratio=abs(finite_median(evidence.log_ratio[at]) or 0),
                )

    def at(self, node: MatchedTensor) -> MeasuredNoise | None:
        return self._by_site.get(node.match.hypothesis.baseline[0])


class UserLimits:
    def __init__(self, limits: Mapping[str, float]) -> None:
        self._limits = [(Rules.parse(rule), limit) for rule, limit in limits.items()]

    def of(self, module: str, cls: str) -> float | None:
        """The last rule that matches wins."""
        return next((v for rules, v in reversed(self._limits) if rules.matches(module, cls)), None)
