"""Numbers as people read them, each marked as exact, an estimate or a bound."""

import math
from collections.abc import Mapping

from layerdiff_core.models.report import Layer, Precision

LEGEND = "~ marks an estimate, and >= or <= a bound. Other numbers are exact."
METRIC_NAMES = {
    "snr_db": "SNR",
    "angle_deg": "angle",
    "ipd": "IPD",
    "kl": "KL",
    "js": "JS",
    "topk": "top-k",
}

# A bound understates the error. These metrics fall as the error grows, so theirs is an upper one.
_UPPER_BOUNDS = ("snr_db", "cosine", "topk", "max_abs_upper")
_SHARES = ("rel_l2", "own_error", "median_row_rel_l2", "worst_row_rel_l2", "noise_rel_l2")


def precision_of(metric: str, precision: Mapping[str, Precision]) -> Precision:
    """A number whose precision is not stated is never shown as exact."""
    family = "rel_l2" if metric in _SHARES else metric.removesuffix("_mean").removesuffix("_max")
    return precision.get(metric) or precision.get(family) or "estimate"


def layer_value(layer: Layer, metric: str) -> str:
    if layer.nonfinite_rows >= max(layer.tokens, 1) and metric != "harm":
        return "-"  # no finite row is left to measure
    precision = (
        "exact" if layer.identical and metric != "harm" else precision_of(metric, layer.precision)
    )
    return marked(metric, getattr(layer, metric, None), precision)


def marked(metric: str, value: float | None, precision: Precision) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    number = _number(metric, value)
    if precision == "bound":
        return f"<={number}" if metric.startswith(_UPPER_BOUNDS) else f">={number}"
    return f"~{number}" if precision == "estimate" else number


def percent(share: float) -> str:
    if share < 1 and f"{100 * share:.3g}" == "100":
        return f"{math.floor(share * 1e5) / 1e3}%"  # almost all must not read as all
    return f"{_three_digits(100 * share)}%"


def error_percent(error: float) -> str:
    """A relative error. Most are estimated from sketches, which support two digits."""
    return f"{error:,.0%}" if error >= 0.1 else f"{100 * error:.2g}%"


def beside_limit(value: float, limit: float) -> str:
    """Three digits, or as many more as tell the value from the limit."""
    digits = next((n for n in range(3, 9) if f"{value:.{n}g}" != f"{limit:.{n}g}"), 3)
    return f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    plural = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural}"


def _number(metric: str, value: float) -> str:
    if metric in _SHARES:
        return error_percent(value)
    if metric.startswith("top"):
        return percent(value)
    if metric == "gain":
        return f"{value:,.0f}x" if value >= 2 else f"{value:.2g}x"
    if metric == "cosine":
        return f"{value:.6f}"
    if metric == "snr_db":
        return f"{value:.1f} dB"
    return _three_digits(value) + " deg" * (metric == "angle_deg")


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
