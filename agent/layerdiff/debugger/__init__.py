"""msprobe's debugger interface. docs/debugger.md describes it."""

from layerdiff.debugger.precision_debugger import PrecisionDebugger

__all__ = ["PrecisionDebugger", "module_dump", "module_dump_end"]

module_dump = PrecisionDebugger.module_dump
module_dump_end = PrecisionDebugger.module_dump_end
