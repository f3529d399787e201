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
    from layerdiff.arrays.onnx_runtime import record_onnx
    from layerdiff.checks import check_ops, perturb, register_reference, shadow
    from layerdiff.debugger import PrecisionDebugger
    from layerdiff.dumping import dumper
    from layerdiff.exact import assert_close, compare_tensors, diagnose_mismatch
    from layerdiff.isolation.in_process import isolate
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
    "isolate",
    "perturb",
    "record_onnx",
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
    "isolate": "isolation.in_process",
    "perturb": "checks",
    "record_onnx": "arrays.onnx_runtime",
    "register_reference": "checks",
    "set_analysis_hook": "analysis_hooks",
    "shadow": "checks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerdiff' has no attribute {name!r}")
    home = "arrays.dumping" if name == "dumper" and not _has_torch() else _HOMES[name]
    value = globals()[name] = getattr(import_module(f"layerdiff.{home}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _has_torch() -> bool:
    from importlib.util import find_spec

    try:
        return find_spec("torch") is not None
    except ImportError:  # a finder that keeps it out
        return False
