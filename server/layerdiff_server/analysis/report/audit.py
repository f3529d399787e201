"""The verdict on one run, from the copies of each prefix that it holds."""

from layerdiff_core.render.numbers import counted
from layerdiff_core.report import Culprit, Finding, Report, Variation
from layerdiff_server.analysis.align.module_names import role
from layerdiff_server.analysis.health.scan import HealthScan
from layerdiff_server.analysis.report.compared import Compared


def as_audit(report: Report, compared: Compared, health: HealthScan, bitwise: bool) -> Report:
    """From the report of the run against itself, whose culprits stand."""
    coverage, copies = report.coverage, len(compared.rows.pairs)
    coverage.tokens_baseline_only = 0
    report.is_audit, report.differences, report.isolate_command = True, [], None
    blamed = {culprit.module for culprit in report.culprits}
    report.variations = compared.variations.found(compared.alignment.nodes, blamed)
    scope = (
        f"{counted(coverage.tokens_compared, 'token')} came more than once, and "
        f"{copies:,} of the copies were compared in {counted(coverage.modules_compared, 'module')}."
    )
    if report.culprits:
        first, count = report.culprits[0], len(report.culprits)
        more = f", and in {counted(count - 1, 'other module')}" if count > 1 else ""
        words = f"Copies of one prefix disagree in {first.module or 'the root module'}{more}."
        report.verdict, report.summary = (
            "regression",
            " ".join(filter(None, [words, first.trigger, scope])),
        )
    elif health.nonfinite:
        module, finding = next(iter(health.nonfinite.items()))
        culprit = Culprit(
            module=module,
            first_position=finding.position,
            explanation=finding.message,
            signs=["nonfinite"],
        )
        _convict(report, [culprit], f"{module or 'The root module'} makes NaN or Inf.")
    elif not coverage.tokens_compared:
        report.verdict = "inconclusive"
        report.summary = (
            "No prefix was computed twice, so there is nothing to compare. Send some requests "
            "again, or check them against a reference model with `--reference`."
        )
    elif bitwise and not compared.totals.all_identical:
        culprits = [_culprit(module, each) for each in report.variations for module in each.modules]
        _convict(report, culprits, f"Copies of one prefix differ in their last bits. {scope}")
    elif coverage.losses:
        report.verdict = "inconclusive"
        report.summary = f"The copies agree, but recorded data was lost. {scope}"
    else:
        is_equal = compared.totals.all_identical
        report.verdict = "identical" if is_equal else "within_noise"
        report.summary = (
            f"Copies of each prefix agree{' bit for bit' if is_equal else ' within rounding'}. "
            f"{scope} A fault that every copy shares shows only with `--reference`."
        )
    return report


def _convict(report: Report, culprits: list[Culprit], summary: str) -> None:
    report.verdict, report.summary, report.culprits = "regression", summary, culprits
    groups: dict[tuple[str, str], list[str]] = {}
    for culprit in culprits:
        groups.setdefault((role(culprit.module), culprit.explanation), []).append(culprit.module)
    report.findings = [
        Finding(title=title if len(modules) > 1 else modules[0], modules=modules, explanation=words)
        for (title, words), modules in groups.items()
    ]


def _culprit(module: str, variation: Variation) -> Culprit:
    return Culprit(
        module=module,
        first_position=None,
        explanation=variation.description,
        signs=[variation.kind],
    )
