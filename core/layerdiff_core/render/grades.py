"""Grades as they are shown beside a verdict."""

from layerdiff_core.models.report import Report
from layerdiff_core.models.verdict import PASSES

AT_FAULT, ACCEPTED = "at fault", "accepted"


def replaced_grades(report: Report) -> dict[str, str]:
    """By module, the words that stand in for grades that would seem to contradict the verdict.

    A grade rates only the size of an error. A small fault is still a fault, and a large error that
    rounding, a limit or an expected quantization explains is not.
    """
    is_pass = report.verdict in PASSES
    accepted = {
        layer.module: ACCEPTED
        for layer in report.layers
        if layer.accepted or (is_pass and layer.grade in ("warn", "fail"))
    }
    failing = {layer.module for layer in report.layers if layer.grade == "fail"} - accepted.keys()
    return accepted | {c.module: AT_FAULT for c in report.culprits if c.module not in failing}
