"""The reasons for a verdict on one run, from the copies of each prefix that it holds."""

from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.verdict.comparison import Case, earned, run_reasons
from layerdiff_analysis.verdict.decision import agrees, decided, equal, fault, no_data
from layerdiff_core.models.report import Culprit, Finding, Report
from layerdiff_core.models.verdict import Reason
from layerdiff_core.render.numbers import counted


def as_audit(case: Case, bitwise: bool) -> Report:
    """Turn the report of the run against itself into an audit's. Its culprits stand."""
    report, compared = case.report, case.compared
    report.coverage.tokens_baseline_only = 0
    report.is_audit, report.differences, report.isolate_command = True, [], None
    blamed = {culprit.module for culprit in report.culprits}
    report.variations = compared.variations.found(compared.alignment.nodes, blamed)
    return decided(report, [*_reasons(case, bitwise), *run_reasons(case)])


def _reasons(case: Case, bitwise: bool) -> list[Reason]:
    report, compared, coverage = case.report, case.compared, case.report.coverage
    tokens, modules = counted(coverage.tokens_compared, "token"), coverage.modules_compared
    scope = (
        f"{tokens} came more than once, and {len(compared.rows.pairs):,} of the copies were "
        f"compared in {counted(modules, 'module')}."
    )
    if report.culprits:
        first, count = report.culprits[0], len(report.culprits)
        more = f", and in {counted(count - 1, 'other module')}" if count > 1 else ""
        words = f"Copies of one prefix disagree in {first.module or 'the root module'}{more}."
        words = " ".join(filter(None, [words, first.trigger, scope]))
        return [fault("culprit", words, module=first.module)]
    for module, finding in case.health.nonfinite.items():
        culprit = Culprit(
            module=module,
            first_position=finding.position,
            explanation=finding.message,
            signs=["nonfinite"],
        )
        _convict(report, [culprit])
        words = f"{module or 'The root module'} makes NaN or Inf."
        return [fault("nonfinite", words, module=module)]
    if case.obstacle:
        return [case.obstacle]
    if not coverage.tokens_compared:
        words = (
            "No prefix was computed twice, so there is nothing to compare. Send some requests "
            "again, or check them against a reference model with `--reference`."
        )
        return [no_data("no_copies", words)]
    is_equal = compared.totals.all_identical
    if bitwise and not is_equal:
        culprits = [
            Culprit(module=m, first_position=None, explanation=each.description, signs=[each.kind])
            for each in report.variations
            for m in each.modules
        ]
        _convict(report, culprits)
        return [fault("bits_differ", f"Copies of one prefix differ in their last bits. {scope}")]
    words = f"Copies of each prefix agree {'bit for bit' if is_equal else 'within rounding'}."
    evidence = (equal if is_equal else agrees)(
        "copies_agree", f"{words} {scope}", scope=f"the copies of {tokens}"
    )
    caveat = "A fault that every copy shares shows only with `--reference`."
    return [*earned(case, evidence), no_data("no_reference", caveat, caveat=True)]


def _convict(report: Report, culprits: list[Culprit]) -> None:
    report.culprits = culprits
    groups: dict[tuple[str, str], list[str]] = {}
    for culprit in culprits:
        groups.setdefault((role(culprit.module), culprit.explanation), []).append(culprit.module)
    report.findings = [
        Finding(title=title if len(modules) > 1 else modules[0], modules=modules, explanation=words)
        for (title, words), modules in groups.items()
    ]
