"""What a test is given, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

from layerdiff_analysis.align.blocks import Flags
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.blame.detect.priors import Prior
from layerdiff_analysis.blame.floors import MeasuredNoise
from layerdiff_analysis.blame.predict.expected import Expected


@dataclass(frozen=True, eq=False)
class Case:
    node: MatchedTensor
    expected: Expected
    prior: Prior
    measured: MeasuredNoise | None
    chance: float  # of a false alarm, for one test
    after_fault: bool  # an earlier module is at fault, so the inherited error is not rounding

    @property
    def at(self) -> int:
        return self.node.site.id

    @property
    def judged(self) -> Flags:
        return self.expected.judged[self.at]  # type: ignore[no-any-return]


class Detection(NamedTuple):
    strength: float  # the evidence over its limit: above 1, the node is at fault
    rows: Flags
