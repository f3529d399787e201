"""What is wrong in one run, seen with no baseline."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.codec import decode_frame
from layerdiff_core.frame import Frame, FrameKey
from layerdiff_core.records import UNMAPPED, Layout, Pass, TokenFlag
from layerdiff_core.report import HealthFinding
from layerdiff_server.analysis.sites import entries_and_exits
from layerdiff_server.analysis.source import RunSource

FLOAT16_MAX = 65504.0
FLOAT8_MAX = {"float8_e4m3fnuz": 240.0, "float8_e4m3": 448.0, "float8_e5m2": 57344.0}
_LEAST_HEADROOM = 4.0
_MOST_OF_A_KIND = 5
_LEAST_ZERO_WIDTH = 8  # a narrower row can be zero by chance


@dataclass(eq=False)
class _Makers:
    """The float tensors that modules made in a layout, in the order they were made."""

    tensors: NDArray[np.intp]
    modules: list[str]
    dtypes: list[str]
    checks_zero: NDArray[np.bool_]
    sources: list[list[int]]


@dataclass
class _Tally:
    dtype: str
    peak: float = 0.0
    zero_passes: int = 0
    first_zero_step: int = 0


class HealthScan:
    def __init__(self) -> None:
        self.nonfinite: dict[str, HealthFinding] = {}
        self.nonfinite_in_thinned: set[str] = set()
        self._tallies: dict[tuple[str, str], _Tally] = {}
        self._layouts: WeakKeyDictionary[Layout, _Makers] = WeakKeyDictionary()

    def add(self, frame: Frame) -> None:
        rank = frame.stream.rank if frame.stream.world_size > 1 else None
        for item in frame.passes:
            if item.layout not in self._layouts:
                self._layouts[item.layout] = _makers(item.layout)
            if len(item.rows) and len(self._layouts[item.layout].tensors):
                self._add_pass(item, self._layouts[item.layout], rank)

    def findings(self) -> list[HealthFinding]:
        zero = [
            HealthFinding(
                kind="all_zero",
                severity="warning",
                module=module,
                step=tally.first_zero_step,
                message=f"Its output is all zeros in {tally.zero_passes} of the passes, "
                "though its input is not.",
            )
            for (module, _), tally in self._tallies.items()
            if tally.zero_passes
        ]
        found = list(self.nonfinite.values())[:_MOST_OF_A_KIND] + zero[:_MOST_OF_A_KIND]
        return found + self._headroom()

    def _add_pass(self, item: Pass, makers: _Makers, rank: int | None) -> None:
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
            self._note_nonfinite(item, makers, bad & real, highest(bad) > 0, rank)
        odd = highest(bad | ((rows["neginf"] | rows["masked"]) > 0)) > 0
        blank = (peaks == 0) & ~odd & (highest(np.ones(len(rows))) > 0)
        for number in np.flatnonzero(blank[makers.tensors] & makers.checks_zero).tolist():
            if not blank[makers.sources[number]].any():
                tally = self._tally(makers, number)
                tally.first_zero_step = tally.first_zero_step if tally.zero_passes else item.step
                tally.zero_passes += 1
        made = peaks[makers.tensors]
        for number in np.flatnonzero(made > min(FLOAT8_MAX.values()) / _LEAST_HEADROOM).tolist():
            tally = self._tally(makers, number)
            tally.peak = max(tally.peak, float(made[number]))

    def _tally(self, makers: _Makers, number: int) -> _Tally:
        dtype = makers.dtypes[number]
        return self._tallies.setdefault((makers.modules[number], dtype), _Tally(dtype))

    def _note_nonfinite(
        self,
        item: Pass,
        makers: _Makers,
        bad_rows: NDArray[np.bool_],
        bad_tensors: NDArray[np.bool_],
        rank: int | None,
    ) -> None:
        first = np.flatnonzero(bad_tensors[makers.tensors])[:1].tolist()
        for number in first:
            module, tensor = makers.modules[number], int(makers.tensors[number])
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
            came_in = bad_tensors[makers.sources[number]].any()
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
                    f"{spec.rows} rows." + (" Its input already held some." if came_in else ""),
                ),
            )

    def _headroom(self) -> list[HealthFinding]:
        found = []
        ranked = sorted(self._tallies.items(), key=lambda entry: -entry[1].peak)
        for (module, dtype), tally in ranked:
            own = next((top for name, top in FLOAT8_MAX.items() if dtype.startswith(name)), None)
            if own and tally.peak >= own:
                message = f"Its {dtype} output reaches the limit of {own:g}: it may be clipped."
                found.append(
                    HealthFinding(
                        kind="float8_headroom", severity="warning", module=module, message=message
                    )
                )
            elif not own and tally.peak * _LEAST_HEADROOM > FLOAT16_MAX:
                if tally.peak > FLOAT16_MAX:
                    room = "which would overflow float16"
                else:
                    room = f"{FLOAT16_MAX / tally.peak:.1f} times short of float16's limit"
                found.append(
                    HealthFinding(
                        kind="float16_headroom",
                        severity="warning" if dtype == "float16" else "info",
                        module=module,
                        message=f"Its output reaches {tally.peak:.5g}, {room}.",
                    )
                )
        over = [(key[0], t.peak) for key, t in ranked if t.peak > 448 and "float8" not in t.dtype]
        found = [
            f
            for kind in ("float16_headroom", "float8_headroom")
            for f in [f for f in found if f.kind == kind][:2]
        ]
        if over:
            message = (
                f"Its output reaches {over[0][1]:.5g}. It and {len(over) - 1} other modules exceed "
                "448, so float8 (e4m3) needs a scale there."
            )
            found.append(
                HealthFinding(
                    kind="float8_headroom", severity="info", module=over[0][0], message=message
                )
            )
        return found


def health_findings(source: RunSource) -> list[HealthFinding]:
    scan = HealthScan()
    for key in sorted(FrameKey(*key) for key in source.frame_keys()):
        scan.add(decode_frame(source.read_frame(key)))
    return scan.findings()


def _makers(layout: Layout) -> _Makers:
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
    return _Makers(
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
