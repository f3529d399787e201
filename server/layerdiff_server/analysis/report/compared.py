"""All that a report is written from."""

from dataclasses import dataclass

from layerdiff_server.analysis.align.alignment import Alignment
from layerdiff_server.analysis.blame.attribution import Attribution
from layerdiff_server.analysis.blame.evidence import Evidence
from layerdiff_server.analysis.blame.row_log import RowLog
from layerdiff_server.analysis.blame.variations import Variations
from layerdiff_server.analysis.report.totals import Totals


@dataclass(frozen=True, eq=False)
class Compared:
    alignment: Alignment
    evidence: Evidence
    totals: Totals
    attribution: Attribution
    rows: RowLog
    variations: Variations  # empty unless it is an audit
