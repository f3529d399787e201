"""A check's results: one for each module or operator, however many calls it had."""

from dataclasses import dataclass, field

import torch

from layerdiff.exact import compare_tensors
from layerdiff.tools.checks.outcome import Outcome
from layerdiff_core.config.typed_text import printable
from layerdiff_core.events import CheckStatus
from layerdiff_core.models.report import Grade, OperatorClass

_ROW_METRICS = ("rel_l2", "snr_db", "cosine", "max_abs", "max_rel", "norm_ratio")
_CLASS_METRICS = {"A": ("kl", "js", "topk"), "B": ("angle_deg",), "C": ("ipd",), "D": ()}


@dataclass
class CheckResult:
    """The details are those of the worst call, and `metrics` are of that call's worst row."""

    module: str
    op: str = ""
    status: CheckStatus = "passed"
    calls: int = 0
    failed_calls: int = 0
    step: int = 0
    message: str = ""
    cls: str = ""
    product: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    operator_class: OperatorClass = "D"
    grade: Grade | None = None
    reproducer: str | None = None  # the folder that replays the first failing call

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __str__(self) -> str:
        place = self.module or self.cls
        name = " in ".join(filter(None, [self.op, place])) or "the model"
        count = f"{self.failed_calls} of {self.calls}" if self.failed_calls else self.calls
        line = f"{name}: {self.status} ({count} call{'s' * (self.calls != 1)})"
        return printable(f"{line}: {self.message}" if self.message else line)


def describe(result: CheckResult, outcome: Outcome, step: int) -> None:
    """Make `outcome` the call that the result tells of."""
    result.status = "passed" if outcome.passed else "failed"
    result.step, result.message, result.product = step, outcome.describe(), outcome.product
    result.metrics, result.grade = {}, None if outcome.passed else "fail"
    if outcome.pair is None:
        return
    operator_class = result.operator_class if outcome.product == "output" else "D"
    reference, observed = outcome.pair
    exact = compare_tensors(
        reference,
        observed,
        probabilities=operator_class == "A" and _is_distribution(reference, observed),
        probes=64 if operator_class == "C" else 1,
    )
    names = _ROW_METRICS + _CLASS_METRICS[operator_class]
    result.metrics = {"error": outcome.error, "limit": outcome.limit}
    result.metrics |= {name: getattr(exact, name) for name in names}
    if not outcome.passed:
        signs = (reference.cpu().double() * observed.cpu().double()) < 0
        result.metrics["sign_flips"] = float(signs.sum())
    result.grade = exact.grade(operator_class)


def _is_distribution(reference: torch.Tensor, observed: torch.Tensor) -> bool:
    """Probabilities must not get a second softmax."""
    negative = bool((reference < 0).any()) or bool((observed < 0).any())
    return not negative and abs(float(reference.sum()) - 1) < 1e-2
