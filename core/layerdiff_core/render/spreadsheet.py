"""CSV with one row a module."""

import io
import math
from csv import writer

from layerdiff_core.config.typed_text import printable
from layerdiff_core.models.prompts import without_prompts
from layerdiff_core.models.report import Layer, Report
from layerdiff_core.render.numbers import precision_of

_METRICS = (
    "rel_l2", "snr_db", "cosine", "angle_deg", "norm_ratio", "ipd", "max_abs_lower",
    "max_abs_upper", "median_row_rel_l2", "worst_row_rel_l2", "noise_rel_l2", "gain",
    "kl", "js", "topk",
)  # fmt: skip
_FIELDS = (
    "module", "cls", "tokens", "identical", *_METRICS, "nonfinite_rows", "zero_rows",
    "operator_class", "grade",
)  # fmt: skip
COLUMNS = (
    *_FIELDS, "estimates", "bounds", "culprit", "first_position", "explanation",
    "verdict", "baseline", "candidate", "own_error", "harm",
)  # fmt: skip


def csv(report: Report, *, with_prompts: bool = False) -> str:
    report = report if with_prompts else without_prompts(report)
    culprits = {culprit.module: culprit for culprit in report.culprits}
    rows = [_layer_row(layer) for layer in report.layers]
    measured = {layer.module for layer in report.layers}
    rows += [{"module": module} for module in culprits if module not in measured]
    for row in rows:
        culprit = culprits.get(str(row["module"]))
        row["culprit"] = culprit is not None
        if culprit:
            row.update(first_position=culprit.first_position, explanation=culprit.explanation)

    output = io.StringIO()
    sheet = writer(output)
    sheet.writerow(COLUMNS)
    names = {"baseline": report.baseline.name, "candidate": report.candidate.name}
    # With no layers, one row still tells the verdict and its reason.
    for row in rows or [{"explanation": report.summary}]:
        row.update(verdict=report.verdict, **names)
        sheet.writerow(_cell(row.get(column)) for column in COLUMNS)
    return output.getvalue()


def _layer_row(layer: Layer) -> dict[str, object]:
    row = {field: getattr(layer, field) for field in (*_FIELDS, "own_error", "harm")}
    present = [] if layer.identical else [m for m in _METRICS if row[m] is not None]
    present += ["harm"] * bool(layer.harm)
    # The ends of the range of the largest error are bounds unless whole tensors were kept.
    ends = layer.precision.get("max_abs", "bound")
    precision = {"max_abs_lower": ends, "max_abs_upper": ends, **layer.precision}
    for column, kind in (("estimates", "estimate"), ("bounds", "bound")):
        row[column] = " ".join(m for m in present if precision_of(m, precision) == kind)
    return row


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if not isinstance(value, str):
        return value
    value = printable(value)
    # A spreadsheet runs a cell that starts with one of these as a formula.
    return f"'{value}" if value.lstrip().startswith((*"=+-@", *"＝＋－＠")) else value
