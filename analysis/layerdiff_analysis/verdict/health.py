"""The reasons for a verdict on one run's health, which needs no comparison."""

from collections.abc import Iterator, Sequence

from layerdiff_analysis.read.mishaps import Mishaps
from layerdiff_analysis.verdict.decision import agrees, fault, no_data
from layerdiff_analysis.verdict.integrity import mishap_reasons
from layerdiff_core.models.report import HealthFinding
from layerdiff_core.models.verdict import Reason
from layerdiff_core.render.numbers import counted


def health_reasons(
    findings: Sequence[HealthFinding], mishaps: Mishaps, passes: int, checks: dict[str, int]
) -> Iterator[Reason]:
    """`passes` counts those with rows, and `checks` the calls of in-process checks by status."""
    for finding in findings:
        if finding.severity == "error":
            words = f"{finding.module or 'The root module'}: {finding.message}"
            yield fault(finding.kind, words, module=finding.module)
    if failed := checks.get("failed", 0) + checks.get("error", 0):
        yield fault("check_failed", f"{counted(failed, 'call')} failed an in-process check.")
    yield from mishap_reasons(mishaps, "run")
    if passes:
        scope = counted(passes, "recorded pass")
        yield agrees("healthy", f"No error shows in {scope}.", scope=scope)
    elif passed := checks.get("passed"):
        yield agrees("checks_passed", f"{counted(passed, 'call')} passed an in-process check.")
    else:
        yield no_data("no_rows", "There are no recorded rows to look at.")
