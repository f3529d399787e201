"""How near the modules' outputs come to the limits of float16 and float8."""

from layerdiff_core.config.rules import is_inside
from layerdiff_core.models.report import HealthFinding

FLOAT16_MAX = 65504.0
E4M3_MAX = 448.0
_FLOAT8_MAX = {"float8_e4m3fnuz": 240.0, "float8_e4m3": E4M3_MAX, "float8_e5m2": 57344.0}
_LEAST_HEADROOM = 4.0
_MOST_OF_A_KIND = 2
_COMPARED = 500  # of the largest peaks

LEAST_NOTABLE_PEAK = min(_FLOAT8_MAX.values())


def headroom_findings(peaks: dict[tuple[str, str], float]) -> list[HealthFinding]:
    """`peaks` holds the largest magnitude of each (module, dtype)."""
    ranked = sorted(peaks.items(), key=lambda entry: -entry[1])
    near_float16, clipped, unscaled = [], [], []
    for (module, dtype), peak in ranked:
        # A parent that adds its child's output to a stream only repeats the finding.
        if any(
            p > peak / 1.25 and is_inside(other, module) for (other, _), p in ranked[:_COMPARED]
        ):
            continue
        limit = next((top for name, top in _FLOAT8_MAX.items() if dtype.startswith(name)), None)
        if limit is None and peak * _LEAST_HEADROOM > FLOAT16_MAX:
            near_float16.append(_near_float16(module, dtype, peak))
        if limit is None and peak > E4M3_MAX:
            unscaled.append((module, peak))
        if limit is not None and peak >= limit:
            clipped.append(_clipped(module, dtype, limit))
    found = near_float16[:_MOST_OF_A_KIND] + clipped[:_MOST_OF_A_KIND]
    if unscaled:
        found.append(_needs_scale(*unscaled[0], others=len(unscaled) - 1))
    return found


def _near_float16(module: str, dtype: str, peak: float) -> HealthFinding:
    room = f"{FLOAT16_MAX / peak:.1f} times short of float16's limit"
    if peak > FLOAT16_MAX:
        room = "which would overflow float16"
    return HealthFinding(
        kind="float16_headroom",
        severity="warning" if dtype == "float16" else "info",
        module=module,
        message=f"Its output reaches {peak:.5g}, {room}.",
    )


def _clipped(module: str, dtype: str, limit: float) -> HealthFinding:
    message = f"Its {dtype} output reaches the limit of {limit:g}: it may be clipped."
    return HealthFinding(kind="float8_headroom", severity="warning", module=module, message=message)


def _needs_scale(module: str, peak: float, others: int) -> HealthFinding:
    message = f"Its output reaches {peak:.5g}, over 448, so float8 (e4m3) needs a scale here"
    message += f" and in {others} more." if others else "."
    return HealthFinding(kind="float8_headroom", severity="info", module=module, message=message)
