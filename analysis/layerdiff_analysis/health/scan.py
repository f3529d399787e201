"""What is wrong in one run, seen with no baseline."""

from weakref import WeakKeyDictionary

import numpy as np

from layerdiff_analysis.health.flow import Made, flow_of
from layerdiff_analysis.health.headroom import LEAST_NOTABLE_PEAK, headroom_findings
from layerdiff_analysis.health.nonfinite import Caches, find_origin
from layerdiff_analysis.health.rows import PassRows
from layerdiff_core.config.rules import is_inside
from layerdiff_core.format.frame import Frame
from layerdiff_core.models.report import HealthFinding
from layerdiff_core.records import Layout

_MOST_OF_A_KIND = 5
_LEAST_ZERO_WIDTH = 8  # a narrower row can be zero by chance


class HealthScan:
    def __init__(self, has_unseen_nonfinite: bool = False) -> None:
        """Set `has_unseen_nonfinite` if earlier frames, which it will not get, had NaN or Inf."""
        self.nonfinite_in_thinned: set[str] = set()
        self._origins: dict[str, HealthFinding] = {}
        self._given: dict[str, HealthFinding] = {}  # NaN or Inf in a root's input
        self._has_unseen_nonfinite = has_unseen_nonfinite
        self._caches: dict[str, Caches] = {}  # by stream
        self._zeros: dict[str, tuple[int, int]] = {}  # by module: the first step, and a count
        self._peaks: dict[tuple[str, str], float] = {}  # by module and dtype
        self._flows: WeakKeyDictionary[Layout, dict[int, Made]] = WeakKeyDictionary()

    @property
    def nonfinite(self) -> dict[str, HealthFinding]:
        """By the module that made it. A spoiled input counts only if no module made any.

        It may be an earlier pass's output, or another rank's.
        """
        return self._origins if self._origins or self._has_unseen_nonfinite else self._given

    def add(self, frame: Frame) -> None:
        rank = frame.stream.rank if frame.stream.world_size > 1 else None
        caches = self._caches.setdefault(frame.key.stream, Caches(self._has_unseen_nonfinite))
        for item in frame.passes:
            if item.layout not in self._flows:
                self._flows[item.layout] = flow_of(item.layout)
            rows, flow = PassRows(item), self._flows[item.layout]
            if not (len(item.rows) and flow):
                continue
            if origin := find_origin(rows, flow, caches, rank):
                module = origin.finding.module
                (self._origins if origin.is_made else self._given).setdefault(
                    module, origin.finding
                )
                if origin.is_made and origin.is_thinned:
                    self.nonfinite_in_thinned.add(module)
            self._note_sizes(rows, flow)

    def findings(self) -> list[HealthFinding]:
        zero = [
            HealthFinding(
                kind="all_zero",
                severity="warning",
                module=module,
                step=step,
                message=f"Its output is all zeros in {passes} of the passes, "
                "though its input is not.",
            )
            for module, (step, passes) in self._zeros.items()
            if not any(is_inside(other, module) for other in self._zeros)
        ]
        found = list(self.nonfinite.values())[:_MOST_OF_A_KIND] + zero[:_MOST_OF_A_KIND]
        return found + headroom_findings(self._peaks)

    def _note_sizes(self, rows: PassRows, flow: dict[int, Made]) -> None:
        """Note outputs that are all zeros, and peaks that come near a format's limit."""
        item, values = rows.item, rows.item.rows
        peaks = rows.highest(np.maximum(values["max"], -values["min"]))
        odd = rows.highest(values["nan"] | values["posinf"] | values["neginf"] | values["masked"])
        blank = (peaks == 0) & (odd == 0) & (rows.highest(rows.real) > 0)
        for tensor in np.flatnonzero(blank | (peaks >= LEAST_NOTABLE_PEAK)).tolist():
            if not ((made := flow.get(tensor)) and made.owner):
                continue
            module = made.owner.module
            if not blank[tensor]:
                key = module, made.spec.dtype
                self._peaks[key] = max(self._peaks.get(key, 0.0), float(peaks[tensor]))
            elif _should_have_values(made) and not blank[made.inputs].any():
                step, passes = self._zeros.get(module, (item.step, 0))
                self._zeros[module] = step, passes + 1


def nonfinite_in(frame: Frame, has_unseen_nonfinite: bool) -> list[str]:
    scan = HealthScan(has_unseen_nonfinite)
    scan.add(frame)
    return list(scan.nonfinite)


def _should_have_values(made: Made) -> bool:
    """A lookup may well give zeros, as for padding, and so may a gradient."""
    call = made.seen_at
    is_result = made.is_main and call.kind != "backward" and made.spec.width >= _LEAST_ZERO_WIDTH
    return is_result and bool(made.inputs or not call.inputs)
