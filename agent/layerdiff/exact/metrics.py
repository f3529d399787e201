"""`compare_tensors`: every exact metric of one pair of tensors."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerdiff.exact.blocks import Floats, Operand, check_tolerances, require_same_shape
from layerdiff.exact.distributions import Blocks, default_k, divergences, top_overlap
from layerdiff.exact.elements import ElementTotals
from layerdiff.exact.probes import Probes
from layerdiff_core.models.report import Grade, OperatorClass
from layerdiff_core.numerics import formulas, operator_classes


@dataclass(frozen=True)
class TensorComparison:
    """docs/exact-metrics.md defines each metric. The defaults describe equal tensors."""

    shape: tuple[int, ...]
    elements: int
    equal: bool = True
    rel_l2: float = 0.0
    snr_db: float = math.inf
    cosine: float = 1.0
    norm_ratio: float = 1.0
    rel_diff: float = 0.0
    max_abs: float = 0.0
    mean_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: float = 0.0
    err_ratio: float = 0.0
    median_row_rel_l2: float = 0.0
    worst_row_rel_l2: float = 0.0
    angle_deg: float = 0.0
    kl: float = 0.0
    js: float = 0.0
    topk: float = 1.0
    k: int = 0
    ipd: float = 0.0
    ipd_p95: float = 0.0
    special_shared: int = 0  # NaN, Inf or mask values that both have in the same place
    special_mismatched: int = 0  # NaN or Inf that only one has

    def grade(self, operator_class: OperatorClass = "D") -> Grade | None:
        """Safe, warn or fail by that class's metric. None if no ordinary value was compared."""
        if self.elements == self.special_shared:
            return None
        metrics = vars(self) | {"nonfinite_rows": self.special_mismatched}
        return operator_classes.grade(operator_class, metrics)

    def __str__(self) -> str:
        if not self.elements:
            return f"shape={list(self.shape)} empty: nothing was compared"
        line = (
            f"shape={list(self.shape)} rel_l2={self.rel_l2:.3g} snr_db={self.snr_db:.1f} "
            f"cosine={self.cosine:.8f} max_abs={self.max_abs:.3g} err_ratio={self.err_ratio:.3g} "
            f"angle_deg={self.angle_deg:.3g} kl={self.kl:.3g} js={self.js:.3g} "
            f"top{self.k}={self.topk:.3g} ipd={self.ipd:.3g}"
        )
        specials = ("special_shared", "special_mismatched")
        return line + "".join(f" {name}={n}" for name in specials if (n := getattr(self, name)))


def compare_tensors(
    reference: Any,
    candidate: Any,
    *,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    k: int | None = None,
    probabilities: bool = False,
    probes: Any = 64,
    seed: int = 0,
) -> TensorComparison:
    """Compare two tensors or arrays of one shape, exactly, in float64.

    `rtol` and `atol` define `err_ratio`, and `k` defines `topk`. With `probabilities`, rows are
    distributions already and get no softmax. `probes` is a count of seeded directions for `ipd`,
    or a tensor of the rows that consume this one.
    """
    left, right = Operand(reference, "reference"), Operand(candidate, "candidate")
    require_same_shape(left, right)
    check_tolerances(rtol=rtol, atol=atol)
    if k is not None and k < 1:
        raise ValueError(f"k is {k}. Give 1 or more.")
    if not left.size:
        return TensorComparison(left.shape, 0)
    k = min(k or default_k(left.width), left.width)

    with np.errstate(all="ignore"):
        totals = ElementTotals(left, right, rtol, atol)
        directions = Probes(probes, left.width, seed)
        sums = np.zeros(7)  # ‖r‖², ‖c‖², ‖d‖², then the rows' angle, KL, JS and overlap
        row_errors, distortions = [], []
        for groups in zip(left.row_groups(), right.row_groups(), strict=True):
            blocks, rows = partial(_paired_blocks, left, right, *groups), len(groups[0])
            squares, error, angle, ipd = _geometry(blocks, rows, totals, directions)
            by_row = angle, *divergences(blocks, rows, probabilities), top_overlap(blocks, rows, k)
            sums += np.vstack([squares, *by_row]).sum(axis=1)
            row_errors.append(error)
            distortions.append(ipd)
        return _assemble(
            left, k, totals, sums, np.concatenate(row_errors), np.concatenate(distortions)
        )


def _paired_blocks(left: Operand, right: Operand, left_rows: Any, right_rows: Any) -> Any:
    return zip(left.column_blocks(left_rows), right.column_blocks(right_rows), strict=True)


def _geometry(
    blocks: Blocks, rows: int, totals: ElementTotals, probes: Probes
) -> tuple[Floats, Floats, Floats, Floats]:
    """Each row's three squared norms, relative error, angle and inner product distortion."""
    squares, broken = np.zeros((3, rows)), np.zeros(rows, bool)
    projections: Any = 0
    for index, pair in enumerate(blocks()):
        reference, candidate, mismatched = totals.add(*pair)
        parts = np.stack([reference, candidate, candidate - reference])
        squares += np.einsum("prc,prc->pr", parts, parts)
        projections = projections + probes.project(parts[::2], index)
        broken |= mismatched
    error, ratio = _error_and_ratio(*squares)
    along_reference, along_difference = np.square(projections).sum(axis=-1)
    ipd = _root_ratio(along_difference, along_reference)
    angle = formulas.angle_deg(error, ratio)
    error[broken], angle[broken], ipd[broken] = np.inf, 90, np.inf
    return squares, error, angle, ipd


def _error_and_ratio(reference: Any, candidate: Any, difference: Any) -> tuple[Floats, Floats]:
    ratio = np.where(reference == candidate, 1, np.sqrt(candidate / reference))
    return _root_ratio(difference, reference), ratio


def _root_ratio(above: Any, below: Any) -> Floats:
    return np.where(above == 0, 0, np.sqrt(above / below))


def _assemble(
    left: Operand, k: int, totals: ElementTotals, sums: Floats, row_errors: Floats, ipd: Floats
) -> TensorComparison:
    error, ratio = _error_and_ratio(*sums[:3])
    angle, kl, js, overlap = (sums[3:] / len(row_errors)).tolist()
    errors = {
        "rel_l2": float(error),
        "rel_diff": float(sums[2] and sums[2] / (sums[0] + sums[1])),
        "max_abs": totals.max_abs,
        "mean_abs": totals.sum_abs / max(left.size - totals.special_shared, 1),
        "max_rel": totals.max_rel,
        "max_ulp": totals.max_ulp,
    }
    if totals.special_mismatched:
        errors = dict.fromkeys(errors, math.inf)
    return TensorComparison(
        shape=left.shape,
        elements=left.size,
        equal=not totals.unequal and not totals.special_mismatched,
        snr_db=float(formulas.snr_db(errors["rel_l2"])),
        cosine=0.0 if totals.special_mismatched else float(formulas.cosine(error, ratio)),
        norm_ratio=float(ratio),
        err_ratio=totals.outside / left.size,
        median_row_rel_l2=float(np.median(row_errors)),
        worst_row_rel_l2=float(row_errors.max()),
        angle_deg=angle,
        kl=kl,
        js=js,
        topk=overlap,
        k=k,
        ipd=float(ipd.mean()),
        ipd_p95=float(np.quantile(ipd, 0.95, method="higher")),
        special_shared=totals.special_shared,
        special_mismatched=totals.special_mismatched,
        **errors,
    )
