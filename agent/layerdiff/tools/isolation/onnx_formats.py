"""The formats of the layers that ONNX Runtime's quantizers write."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerdiff.arrays.onnx.scopes import Scope, unrounded_sources
from layerdiff.capture.model.quantization import WHOLE, NumberFormat, Scheme
from layerdiff.tools.isolation.rounding import RoundingModel, best_steps, weight_variance

_CODES = "_quantized"  # the quantizer names a weight's parts NAME_quantized, NAME_scale and so on


class GraphFormats:
    def __init__(self, graph: Any, folder: Path | None) -> None:
        self._folder = str(folder or "")
        self._stored = {weight.name: weight for weight in graph.initializer}
        restorers = [node for node in graph.node if node.op_type == "DequantizeLinear"]
        self._restored_from = {node.output[0]: node.input[0] for node in restorers}
        self._rounded = unrounded_sources(graph)
        self._is_static = any(node.op_type == "QuantizeLinear" for node in graph.node)

    def rounding_model(self, scope: Scope, width: int) -> RoundingModel | None:
        """`width` is that of the module's output."""
        if (found := self._weight(scope, width)) is None:
            return None
        node, weight, format = found
        variance = weight_variance(weight, format)
        if node.op_type == "Gather":
            return RoundingModel(str(Scheme("ONNX", format)), by_row=float(variance.sum(1).mean()))
        inputs = None
        if node.input[0] in self._rounded or node.op_type == "DynamicQuantizeMatMul":
            inputs = NumberFormat(8, block=(WHOLE, WHOLE), is_static=self._is_static)
        return RoundingModel.of_linear(
            str(Scheme("ONNX", format, inputs)), weight, variance, inputs
        )

    def holds_other_layers(self, scope: Scope) -> bool:
        """Whether quantized layers lie in a block's own code, as when they lost their names."""
        names = (self._restored_from.get(name, name) for n in scope.nodes for name in n.input)
        count = sum(map(self._is_matrix_of_codes, names))
        count += sum(node.op_type == "MatMulNBits" for node in scope.nodes)
        return count > scope.is_leaf

    def steps(self, scope: Scope, width: int) -> Tensor | None:
        found = self._weight(scope, width)
        return None if found is None or found[0].op_type == "Gather" else best_steps(*found[1:])

    def _weight(self, scope: Scope, width: int) -> tuple[Any, Tensor, NumberFormat] | None:
        """The node that reads a leaf's one quantized matrix, that matrix and its format."""
        found = []
        for node in scope.nodes if scope.is_leaf else ():
            if node.op_type == "MatMulNBits":
                found.append((node, *self._in_blocks(node)))
            for name in (self._restored_from.get(name, name) for name in node.input):
                if self._is_matrix_of_codes(name):
                    found.append((node, *self._in_bytes(node, name)))
        return found[0] if len(found) == 1 and width in found[0][1].shape else None

    def _is_matrix_of_codes(self, name: str) -> bool:
        return name.endswith(_CODES) and name in self._stored and len(self._stored[name].dims) == 2

    def _in_bytes(self, node: Any, name: str) -> tuple[Tensor, NumberFormat]:
        codes, stem = self._array(name), name.removesuffix(_CODES)
        scale, zero = (self._array(f"{stem}_{part}") for part in ("scale", "zero_point"))
        is_turned = any(each.name == "transB" and each.i for each in node.attribute)
        matrix = codes if node.op_type == "Gather" or is_turned else codes.T
        values = (matrix.astype(np.float32) - zero.reshape(-1, 1)) * scale.reshape(-1, 1)
        bits = 7 if self._has_reduced_range and node.op_type != "Gather" else 8
        block = (1 if scale.size > 1 else WHOLE, WHOLE)
        middles = (0,) if codes.dtype == np.int8 else (63, 64, 127, 128)
        is_symmetric = bool(np.isin(zero, middles).all())
        return torch.tensor(values), NumberFormat(bits, False, block, is_symmetric)

    def _in_blocks(self, node: Any) -> tuple[Tensor, NumberFormat]:
        """Its codes are packed along the input, the lowest bits first."""
        sizes = {each.name: each.i for each in node.attribute}
        bits, packed = sizes.get("bits", 4), self._array(node.input[1])
        codes = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
        codes = codes.reshape(sizes["N"], -1, sizes["block_size"]).astype(np.float32)
        is_symmetric = not any(node.input[3:4])
        # Zero points only shift a block, and its range is all that the prediction needs.
        middle = 1 << bits - 1 if is_symmetric else codes.mean(2, keepdims=True)
        values = (codes - middle) * self._array(node.input[2]).reshape(sizes["N"], -1, 1)
        weight = torch.tensor(values.reshape(sizes["N"], -1)[:, : sizes["K"]])
        return weight, NumberFormat(bits, False, (1, sizes["block_size"]), is_symmetric)

    @cached_property
    def _has_reduced_range(self) -> bool:
        """With `reduce_range` the quantizer uses 7 bits. The file does not say so."""
        names = filter(self._is_matrix_of_codes, self._stored)
        spans = [np.ptp(self._array(name).astype(np.int16)) for name in names]
        return bool(np.median(spans) <= 129)

    def _array(self, name: str) -> NDArray[Any]:
        return np.asarray(onnx.numpy_helper.to_array(self._stored[name], self._folder))
