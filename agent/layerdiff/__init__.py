"""The agent: records layer summaries inside an inference process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Nothing is imported until it is used: every Python process of a launch imports this package.
_HOMES = {
    "PrecisionDebugger": "debugger",
    "Recorder": "recorder.dumping",
    "add_analysis_hook": "tools.analysis_hooks",
    "analysis_results": "tools.analysis_hooks",
    "assert_close": "exact",
    "check_ops": "tools.checks",
    "clear_analysis_hooks": "tools.analysis_hooks",
    "compare_tensors": "exact",
    "diagnose_mismatch": "exact",
    "dumper": "recorder.dumping",
    "get_tensor_info": "tools.tensor_info",
    "isolate": "tools.isolation.in_process",
    "perturb": "tools.checks",
    "record_onnx": "arrays.onnx.session",
    "register_reference": "tools.checks",
    "set_analysis_hook": "tools.analysis_hooks",
    "shadow": "tools.checks",
}

if TYPE_CHECKING:
    from layerdiff.arrays.onnx.session import record_onnx as record_onnx
    from layerdiff.debugger import PrecisionDebugger as PrecisionDebugger
    from layerdiff.exact import assert_close as assert_close
    from layerdiff.exact import compare_tensors as compare_tensors
    from layerdiff.exact import diagnose_mismatch as diagnose_mismatch
    from layerdiff.recorder.dumping import Recorder as Recorder
    from layerdiff.recorder.dumping import dumper as dumper
    from layerdiff.tools.analysis_hooks import add_analysis_hook as add_analysis_hook
    from layerdiff.tools.analysis_hooks import analysis_results as analysis_results
    from layerdiff.tools.analysis_hooks import clear_analysis_hooks as clear_analysis_hooks
    from layerdiff.tools.analysis_hooks import set_analysis_hook as set_analysis_hook
    from layerdiff.tools.checks import check_ops as check_ops
    from layerdiff.tools.checks import perturb as perturb
    from layerdiff.tools.checks import register_reference as register_reference
    from layerdiff.tools.checks import shadow as shadow
    from layerdiff.tools.isolation.in_process import isolate as isolate
    from layerdiff.tools.tensor_info import get_tensor_info as get_tensor_info
else:
    __all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'layerdiff' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"layerdiff.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
