"""The agent: records layer summaries inside an inference process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerdiff.analysis_hooks import (
        add_analysis_hook,
        analysis_results,
        clear_analysis_hooks,
        set_analysis_hook,
    )
    from layerdiff.checks import check_ops, perturb, register_reference, shadow
    from layerdiff.debugger import PrecisionDebugger
    from layerdiff.dumping import dumper
    from layerdiff.exact import assert_close, compare_tensors, diagnose_mismatch
    from layerdiff.tensor_info import get_tensor_info

__all__ = [
    "PrecisionDebugger",
    "add_analysis_hook",
    "analysis_results",
    "assert_close",
    "check_ops",
    "clear_analysis_hooks",
    "compare_tensors",
    "diagnose_mismatch",
    "dumper",
    "get_tensor_info",
    "perturb",
    "register_reference",
    "set_analysis_hook",
    "shadow",
]

# Nothing is imported until it is used: every Python process of a launch imports this package.
_HOMES = {
    "PrecisionDebugger": "debugger",
    "add_analysis_hook": "analysis_hooks",
    "analysis_results": "analysis_hooks",
    "assert_close": "exact",
    "check_ops": "checks",
    "clear_analysis_hooks": "analysis_hooks",
    "compare_tensors": "exact",
    "diagnose_mismatch": "exact",
    "dumper": "dumping",
    "get_tensor_info": "tensor_info",
    "perturb": "checks",
    "register_reference": "checks",
    "set_analysis_hook": "analysis_hooks",
    "shadow": "checks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerdiff' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"layerdiff.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
