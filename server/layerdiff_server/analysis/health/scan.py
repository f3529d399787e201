"""What is wrong in one run, seen with no baseline."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.codec import decode_frame
from layerdiff_core.frame import Frame, FrameKey
from layerdiff_core.records import UNMAPPED, Layout, Pass, TokenFlag
from layerdiff_core.report import HealthFinding
from layerdiff_server.analysis.health.headroom import (
    LEAST_NOTABLE_PEAK,
    headroom_findings,
    is_inside,
)
from layerdiff_server.analysis.read.sites import entries_and_exits
from layerdiff_server.analysis.read.source import RunSource

_MOST_OF_A_KIND = 5
_LEAST_ZERO_WIDTH = 8  # a narrower row can be zero by chance


@dataclass(eq=False)
class _Producers:
    """The float tensors that modules made in a layout, in the order they were made."""

    tensors: NDArray[np.intp]
    modules: list[str]
    dtypes: list[str]
    checks_zero: NDArray[np.bool_]
    sources: list[list[int]]


class HealthScan:
    def __init__(self) -> None:
        self.nonfinite: dict[str, HealthFinding] = {}
        self.nonfinite_in_thinned: set[str] = set()
        self._zeros: dict[str, tuple[int, int]] = {}  # by module: the first step, and a count
        self._peaks: dict[tuple[str, str], float] = {}  # by module and dtype
        self._layouts: WeakKeyDictionary[Layout, _Producers] = WeakKeyDictionary()

    def add(self, frame: Frame) -> None:
        rank = frame.stream.rank if frame.stream.world_size > 1 else None
        for item in frame.passes:
            if item.layout not in self._layouts:
                self._layouts[item.layout] = _producers(item.layout)
            if len(item.rows) and len(self._layouts[item.layout].tensors):
                self._add_pass(item, self._layouts[item.layout], rank)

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

    def _add_pass(self, item: Pass, producers: _Producers, rank: int | None) -> None:
        rows, starts = item.rows, item.layout.row_starts
        real = _real_rows(item)
        # reduceat needs each start inside the array; tensors with no rows are not among the makers.
        cuts = np.minimum(starts[:-1], len(rows))

        def highest(values: NDArray[np.generic]) -> NDArray[np.float64]:
            return np.maximum.reduceat(np.append(np.where(real, values, 0), 0), cuts).astype(
                np.float64
            )

        peaks = highest(np.maximum(rows["max"], -rows["min"]))
        # -inf alone is how masks are written.
        bad = (rows["nan"] | rows["posinf"]) > 0
        if (bad & real).any():
            tainted = highest(bad | (rows["neginf"] > 0)) > 0
            self._note_nonfinite(item, producers, bad & real, highest(bad) > 0, tainted, rank)
        odd = highest(bad | ((rows["neginf"] | rows["masked"]) > 0)) > 0
        blank = (peaks == 0) & ~odd & (highest(np.ones(len(rows))) > 0)
        for number in np.flatnonzero(blank[producers.tensors] & producers.checks_zero).tolist():
            if not blank[producers.sources[number]].any():
                step, passes = self._zeros.get(producers.modules[number], (item.step, 0))
                self._zeros[producers.modules[number]] = step, passes + 1
        made = peaks[producers.tensors]
        for number in np.flatnonzero(made >= LEAST_NOTABLE_PEAK).tolist():
            key = producers.modules[number], producers.dtypes[number]
            self._peaks[key] = max(self._peaks.get(key, 0.0), float(made[number]))

    def _note_nonfinite(
        self,
        item: Pass,
        producers: _Producers,
        bad_rows: NDArray[np.bool_],
        bad_tensors: NDArray[np.bool_],
        tainted: NDArray[np.bool_],  # with -inf too
        rank: int | None,
    ) -> None:
        first = np.flatnonzero(bad_tensors[producers.tensors])[:1].tolist()
        for number in first:
            module, tensor = producers.modules[number], int(producers.tensors[number])
            spec, start = item.layout.tensors[tensor], item.layout.row_starts[tensor]
            own = item.rows_of(tensor)
            bad = np.asarray(bad_rows[start : start + own.size].reshape(own.shape).any(axis=0))
            position = None
            if spec.axis != UNMAPPED:
                rows = item.axes[spec.axis]
                tokens = item.tokens[(rows >= 0) & bad[rows]]
                position = int(tokens["position"].min()) if len(tokens) else None
                if (tokens["flags"] & int(TokenFlag.THINNED)).any():
                    self.nonfinite_in_thinned.add(module)
            what = "NaN" if own["nan"][:, bad].any() else "Inf"
            came_in = tainted[producers.sources[number]].any()
            self.nonfinite.setdefault(
                module,
                HealthFinding(
                    kind="nonfinite",
                    severity="error",
                    module=module,
                    step=item.step,
                    position=position,
                    rank=rank,
                    message=f"The first {what} of the pass is here, in {int(bad.sum())} of "
                    f"{spec.rows} rows." + (" Its input was not finite either." if came_in else ""),
                ),
            )


def health_findings(source: RunSource) -> list[HealthFinding]:
    scan = HealthScan()
    for key in sorted(FrameKey(*key) for key in source.frame_keys()):
        scan.add(decode_frame(source.read_frame(key)))
    return scan.findings()


def _producers(layout: Layout) -> _Producers:
    made: dict[int, tuple[str, bool, list[int]]] = {}
    outside: set[int] = set()
    for index, is_output in entries_and_exits(layout):
        call = layout.calls[index]
        owner = call if is_output else layout.calls[call.parent] if call.parent >= 0 else None
        for number, (_, tensor) in enumerate(call.outputs if is_output else call.inputs):
            spec = layout.tensors[tensor]
            if tensor in made or tensor in outside or not spec.rows or "float" not in spec.dtype:
                continue
            if owner is None:
                outside.add(tensor)
                continue
            sources = [t for _, t in owner.inputs if "float" in layout.tensors[t].dtype]
            main = is_output and number == 0 and call.kind != "backward"
            checks_zero = (
                main and spec.width >= _LEAST_ZERO_WIDTH and bool(sources or not call.inputs)
            )
            made[tensor] = owner.module, checks_zero, sources
    return _Producers(
        tensors=np.array(list(made), np.intp),
        modules=[module for module, _, _ in made.values()],
        dtypes=[layout.tensors[tensor].dtype for tensor in made],
        checks_zero=np.array([checks for _, checks, _ in made.values()], bool),
        sources=[sources for _, _, sources in made.values()],
    )


def _real_rows(item: Pass) -> NDArray[np.bool_]:
    """All rows but those of padding. With padding about, rows of unknown tokens may be it too."""
    padding = (item.tokens["flags"] & int(TokenFlag.PADDING)) != 0
    if not padding.any():
        return np.ones(len(item.rows), bool)
    real = np.zeros(len(item.rows), bool)
    kept = [rows[(rows >= 0) & ~padding] for rows in item.axes]
    for spec, start in zip(item.layout.tensors, item.layout.row_starts.tolist(), strict=False):
        for segment in range(len(spec.segments) if spec.axis != UNMAPPED else 0):
            real[start + segment * spec.rows + kept[spec.axis]] = True
    return real
