"""A few facts about every compared token. The evidence for blame holds only a sample of them."""

import numpy as np

from layerdiff_analysis.blame.evidence import Evidence, Mark
from layerdiff_analysis.measure.errors import Measured
from layerdiff_analysis.read.sites import TensorSite
from layerdiff_core.rows import Rows

ENTRY = np.dtype(
    [
        ("name", "<u8"),
        ("position", "<i4"),
        ("flags", "<u4"),
        ("rerouted", "?"),  # a router chose otherwise for it
        ("spoiled", "?"),  # the baseline has NaN or Inf for it, and the candidate has none
        ("logit_error", "<f4"),  # the RMS difference of its logits; NaN if none were compared
        ("logit_size", "<f4"),  # the RMS of the baseline's logits
    ]
)


class TokenLog:
    def __init__(self) -> None:
        self.sites: set[TensorSite] = set()  # of both runs, where a row was compared
        self._parts = [np.zeros(0, ENTRY)]

    def add(self, tokens: Rows, measured: Measured, evidence: Evidence) -> None:
        distances, entries = measured.distances, np.zeros(len(tokens), ENTRY)
        for name in ("name", "position", "flags"):
            entries[name] = tokens[name]
        entries["rerouted"] = (evidence.marks & int(Mark.EXCUSED)).any(axis=0)
        entries["spoiled"] = distances.baseline_nonfinite.any(axis=0)
        logits = [node.site.id for node in measured.row_sets if node.site.spec.logits]
        with np.errstate(invalid="ignore"):
            errors = evidence.error[logits] * evidence.size[logits]
        entries["logit_error"] = np.fmax.reduce(errors, axis=0, initial=np.nan)
        entries["logit_size"] = np.fmax.reduce(evidence.size[logits], axis=0, initial=np.nan)
        self._parts.append(entries)
        has_rows = np.asarray(distances.compared.any(axis=1)).tolist()
        for node, row_set in measured.row_sets.items():
            if has_rows[row_set] and node.site not in self.sites:
                self.sites.update(node.match.hypothesis.candidate + node.match.hypothesis.baseline)

    @property
    def entries(self) -> Rows:
        """One for each token pair, in the order of the `RowLog`."""
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]
