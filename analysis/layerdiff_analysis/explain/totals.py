"""Each module's metrics over all compared tokens, added up chunk by chunk."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from layerdiff_analysis.align.blocks import Floats
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.measure.errors import Measured
from layerdiff_analysis.measure.logits import Divergence, output_of
from layerdiff_core.models.report import Layer, OperatorClass, OutputEffect, Precision
from layerdiff_core.numerics import formulas
from layerdiff_core.numerics.operator_classes import HEADLINE, classify, grade
from layerdiff_core.rows import Rows

_SUMS = (
    "rows",
    "identical",
    "exact",
    "nonfinite",
    "zero",
    "error",
    "baseline",
    "candidate",
    "angle",
    "rel",
)
_PEAKS = ("max_abs", "max_abs_upper", "worst", "worst_angle")


@dataclass
class _Distribution:
    rows: int = 0
    exact: int = 0
    kl: float = 0.0
    kl_max: float = 0.0
    left_out: float = 0.0
    js: float = 0.0
    topk: float = 0.0
    top1: int = 0


class Totals:
    def __init__(self) -> None:
        self._sums: dict[str, Floats] = {}
        self._peaks: dict[str, Floats] = {}
        self._distributions: dict[str, _Distribution] = {}
        self.all_identical = True
        self.baseline_nonfinite_rows = 0
        self.tokens: set[int] = set()  # the prefix hashes of the compared tokens
        self.output_module = ""
        self.output_roots = ("", "")  # the baseline's and the candidate's

    def add(self, measured: Measured, divergences: dict[MatchedTensor, Divergence]) -> None:
        d = measured.distances
        finite = d.compared & ~d.nonfinite
        rel = np.where(finite, measured.rel_l2, 0)
        error = d.error * finite
        with np.errstate(all="ignore"):
            ratio = np.where(d.baseline + d.candidate > 0, np.sqrt(d.candidate / d.baseline), 1)
        angle = np.where(finite, formulas.angle_deg(rel, ratio), 0)
        counted = (
            d.compared,
            d.identical & d.compared,
            d.exact & d.compared,
            d.nonfinite,
            d.all_zero,
        )
        added = (error, d.baseline * finite, d.candidate * finite, angle, rel)
        sums = np.stack([values.sum(axis=1) for values in counted + added], axis=1)
        # No element can differ by more than the two rows' ranges allow.
        spread = np.maximum(d.candidate_max - d.baseline_min, d.baseline_max - d.candidate_min)
        spread = np.where(spread > 0, spread, np.sqrt(d.baseline) + np.sqrt(d.candidate))
        peaks = (d.max_abs * finite, np.where(d.exact, d.max_abs, spread) * finite, rel, angle)
        highest = np.stack([values.max(axis=1) for values in peaks], axis=1)

        self.baseline_nonfinite_rows += int(d.baseline_nonfinite.sum())
        for node, row_set in measured.row_sets.items():
            if not node.is_choice or node.site.is_output:
                self.all_identical &= bool(sums[row_set, 0] == sums[row_set, 1])
            if node.site.main and sums[row_set, 0]:
                label = node.site.call.label
                self._sums[label] = self._sums.get(label, 0) + sums[row_set]
                self._peaks[label] = np.maximum(self._peaks.get(label, 0), highest[row_set])
        if output := output_of(divergences):
            self.output_module = output.site.call.label
            sites = output.match.hypothesis.baseline[0], output.site
            self.output_roots = sites[0].call.key.root, sites[1].call.key.root
        for node, found in divergences.items():
            self._add_distribution(node.site.call.label, found)

    def add_tokens(self, measured: Measured, tokens: Rows) -> None:
        outputs = [row_set for node, row_set in measured.row_sets.items() if node.site.is_output]
        seen = np.asarray(measured.distances.compared[outputs].any(axis=0))
        self.tokens.update(tokens["name"][seen].tolist())

    def has(self, label: str) -> bool:
        return label in self._sums

    def is_exact(self, label: str) -> bool:
        """Whether whole tensors were compared, or needed not be."""
        return label in self._sums and bool(self._sums[label][0] == self._sums[label][2])

    def layer(
        self, node: MatchedTensor, classes: Mapping[str, OperatorClass], **extra: float | None
    ) -> Layer:
        call = node.site.call
        t = dict(
            zip(_SUMS + _PEAKS, [*self._sums[call.label], *self._peaks[call.label]], strict=True)
        )
        rows, sound = int(t["rows"]), not t["nonfinite"]
        size = t["baseline"] or t["candidate"] or 1.0
        rel = math.sqrt(t["error"] / size)
        ratio = math.sqrt(t["candidate"] / size) if t["baseline"] else math.inf if rel else 1.0
        values = {
            "rel_l2": rel,
            "snr_db": formulas.snr_db(rel),
            "cosine": formulas.cosine(rel, ratio),
            "angle_deg": t["angle"] / rows,
            "norm_ratio": ratio,
            "ipd": t["rel"] / rows,  # what isotropic probes come to
            "max_abs_lower": t["max_abs"],
            "max_abs_upper": t["max_abs_upper"],
            "worst_row_rel_l2": t["worst"],
            "worst_row_cosine": math.cos(math.radians(t["worst_angle"])),
        }
        metrics = {name: _finite(value) if sound else None for name, value in values.items()}
        precision = _precision(node, exact=t["exact"] == rows)
        if found := self._distributions.get(call.label):
            metrics |= {n: _finite(getattr(found, n) / found.rows) for n in ("kl", "js", "topk")}
            precision |= _distribution_precision(found, t["identical"] == rows) | {"topk": "exact"}
        operator_class = classify(call.module, call.cls, classes)
        graded = operator_class if metrics.get(HEADLINE[operator_class]) is not None else "D"
        return Layer.model_validate(
            metrics
            | extra
            | {
                "module": call.label,
                "cls": call.cls,
                "tokens": rows,
                "identical": t["identical"] == rows,
                "nonfinite_rows": int(t["nonfinite"]),
                "zero_rows": int(t["zero"]),
                "precision": precision,
                "operator_class": operator_class,
                "headline": HEADLINE[graded],
                "grade": grade(graded, metrics | {"nonfinite_rows": t["nonfinite"]}),
                "matched": node.match.description,
            }
        )

    def output_effect(self) -> OutputEffect | None:
        label = self.output_module
        found = self._distributions.get(label)
        if not found or label not in self._sums:
            return None
        marks = _distribution_precision(found, self._sums[label][0] == self._sums[label][1])
        return OutputEffect(
            module=label,
            tokens=found.rows,
            kl_mean=_finite(found.kl / found.rows),
            kl_mean_upper=_finite((found.kl + found.left_out) / found.rows),
            kl_max=_finite(found.kl_max),
            js_mean=_finite(found.js / found.rows),
            top1_agreement=found.top1 / found.rows,
            topk_overlap=found.topk / found.rows,
            precision={"kl_mean": marks["kl"], "kl_max": marks["kl"], "js_mean": marks["js"]}
            | {"top1_agreement": "exact", "topk_overlap": "exact"},
        )

    def _add_distribution(self, label: str, found: Divergence) -> None:
        known = ~np.isnan(found.kl)
        if known.any():
            total = self._distributions.setdefault(label, _Distribution())
            total.rows += int(known.sum())
            total.exact += int(found.exact[known].sum())
            total.top1 += int(found.top1[known].sum())
            total.kl += float(found.kl[known].sum())
            total.left_out += float(found.left_out[known].sum())
            total.js += float(found.js[known].sum())
            total.topk += float(found.topk[known].sum())
            total.kl_max = max(total.kl_max, float(found.kl[known].max()))


def _precision(node: MatchedTensor, exact: bool) -> dict[str, Precision]:
    blocks = node.match.blocks
    rough: Precision = (
        "bound" if blocks[0].statistics_only or node.match.is_reordered else "estimate"
    )
    distance: Precision = "exact" if exact else rough
    summed = any(sum(t.width for t in b.candidate + b.baseline) > 2 * b.width for b in blocks)
    names = (
        "rel_l2",
        "snr_db",
        "cosine",
        "angle_deg",
        "ipd",
        "worst_row_rel_l2",
        "worst_row_cosine",
    )
    return dict.fromkeys(names, distance) | {
        "median_row_rel_l2": distance if len(blocks) == 1 else rough,
        "gain": "estimate",
        "norm_ratio": "estimate" if summed else "exact",
        "max_abs_lower": "exact" if exact else "bound",
        "max_abs_upper": "exact" if exact else "bound",
    }


def _distribution_precision(found: _Distribution, identical: bool) -> dict[str, Precision]:
    return dict.fromkeys(
        ("kl", "js"), "exact" if identical or found.exact == found.rows else "bound"
    )


def _finite(value: float | Floats) -> float | None:
    return float(value) if math.isfinite(value) else None
