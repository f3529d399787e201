"""Checks that need no baseline run: they repeat a call in another way and compare.

A call is followed through these files in order: module_watch or operator_watch chooses it,
`layerdiff.rerun` copies it and runs it again, judge compares, and check records.
"""

from layerdiff.rerun.trusted import register_reference
from layerdiff.tools.checks.check import Check
from layerdiff.tools.checks.environment import from_environment
from layerdiff.tools.checks.operator_check import check_ops
from layerdiff.tools.checks.perturb_check import perturb
from layerdiff.tools.checks.results import CheckResult
from layerdiff.tools.checks.shadow_check import shadow

__all__ = [
    "Check",
    "CheckResult",
    "check_ops",
    "from_environment",
    "perturb",
    "register_reference",
    "shadow",
]
