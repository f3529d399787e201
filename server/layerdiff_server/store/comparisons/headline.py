"""The part of a report that lists and History need, stored beside it so that they read no more."""

from pydantic import Field

from layerdiff_core.models.api import ReportKind
from layerdiff_core.models.gates import flag_of
from layerdiff_core.models.prompts import without_token_ids
from layerdiff_core.models.report import Culprit, Report, ReportModel, RunRef

# Runs that differ in one of these have other errors, so History follows them apart.
_SERIES_KEYS = ("dtype", "autocast", "quantization", "device", "attention")
_ENGINES = ("vllm", "sglang", "onnxruntime")


class Headline(ReportModel):
    """The defaults are for headlines that an earlier release stored."""

    summary: str
    culprits: list[Culprit]
    kind: ReportKind = "comparison"
    baseline: RunRef | None = None
    findings: list[str] = Field(default_factory=list)
    failed_gates: list[str] = Field(default_factory=list)
    series: str = ""  # how the candidate's setup differs from the baseline's
    tokens: int = 0
    modules: int = 0

    @classmethod
    def of(cls, report: Report, kind: ReportKind | None = None) -> "Headline":
        own: ReportKind = "isolation" if report.proof else "comparison"
        return cls(
            summary=without_token_ids(report.summary),
            culprits=report.culprits,
            kind=kind or ("audit" if report.is_audit else own),
            baseline=None if report.is_audit else report.baseline,
            findings=[finding.title for finding in report.findings],
            failed_gates=[flag_of(each.gate) for each in report.gates if each.status == "failed"],
            series=_series(report),
            tokens=report.coverage.tokens_compared,
            modules=report.coverage.modules_compared,
        )

    @classmethod
    def read(cls, stored: str | None, error: str | None = None) -> "Headline":
        """A comparison that failed has an error and no headline."""
        if stored is None:
            return cls(summary=error or "", culprits=[])
        headline = cls.model_validate_json(stored)
        headline.summary = without_token_ids(headline.summary)
        return headline


def _series(report: Report) -> str:
    changed = {each.key: each for each in report.differences if each.kind == "environment"}
    values = [str(changed[key].candidate or f"no {key}") for key in _SERIES_KEYS if key in changed]
    engines = [key for key in _ENGINES if key in changed and changed[key].baseline is None]
    return ", ".join(values + engines)
