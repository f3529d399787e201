"""All that a report is written from."""

from dataclasses import dataclass

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.blame.evidence import Evidence
from layerdiff_analysis.blame.noise import NoiseModel
from layerdiff_analysis.blame.observe.observer import Observer
from layerdiff_analysis.blame.row_log import RowLog
from layerdiff_analysis.blame.variations import Variations
from layerdiff_analysis.explain.token_log import TokenLog
from layerdiff_analysis.explain.totals import Totals


@dataclass(frozen=True, eq=False)
class Compared:
    alignment: Alignment
    evidence: Evidence
    totals: Totals
    observer: Observer
    rows: RowLog
    variations: Variations  # empty unless it is an audit
    model: NoiseModel
    tokens: TokenLog
