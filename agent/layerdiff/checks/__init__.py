"""Checks that need no baseline run: they repeat a call in another way and compare.

A call is followed through these files in order: module_watch or operator_watch chooses it,
module_call or operator_call copies it, sandbox runs it again, judge compares, check records.
"""

from layerdiff.checks.check import Check
from layerdiff.checks.environment import from_environment
from layerdiff.checks.operator_check import check_ops
from layerdiff.checks.perturb_check import perturb
from layerdiff.checks.results import CheckResult
from layerdiff.checks.shadow_check import shadow
from layerdiff.checks.trusted import register_reference

__all__ = [
    "Check",
    "CheckResult",
    "check_ops",
    "from_environment",
    "perturb",
    "register_reference",
    "shadow",
]
