"""What ONNX Runtime's quantizer did to a graph."""

from typing import Any

from layerdiff.arrays.onnx.scopes import Scope, unrounded_sources
from layerdiff_core.events import InputRounding

# These round their own input, so no node before them shows it.
_ROUND_INSIDE = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_KINDS = {
    "MatMulNBits": "ONNX weights in blocks",
    "MatMulInteger": "ONNX dynamic int8",
    "ConvInteger": "ONNX dynamic int8",
    "DynamicQuantizeMatMul": "ONNX dynamic int8",
    "QuantizeLinear": "ONNX static",
    "DequantizeLinear": "ONNX weights only",
}


def quantization_of(graph: Any) -> str:
    """Empty if the graph is not quantized."""
    used = {node.op_type for node in graph.node}
    return next((words for operator, words in _KINDS.items() if operator in used), "")


def input_roundings(graph: Any, scopes: list[Scope]) -> dict[str, InputRounding]:
    rounded = unrounded_sources(graph)
    return {
        scope.path: InputRounding(bits=8, group="tensor", is_in_format=True)
        for scope in scopes
        if any(n.op_type in _ROUND_INSIDE or rounded.keys() & n.input for n in scope.nodes)
    }
