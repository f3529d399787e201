"""From a graph's uses of weights to the tree of calls that Hugging Face's model would make."""

from dataclasses import dataclass, field
from typing import NamedTuple

import gguf
import numpy as np

from layerdiff.engines.llama_cpp.channel import CALL, CallKind
from layerdiff.engines.llama_cpp.paths import Paths, role_of
from layerdiff_core.events import InputRounding

Slots = list[tuple[str, int]]  # each slot's tap

_CLASSES = {
    CallKind.LOOKUP: "Embedding",
    CallKind.NORM: "Norm",
    CallKind.MATRIX: "Linear",
    CallKind.EXPERTS: "Experts",
}
# A module that ends with one of these weights returns that weight's output.
_CLOSING = {"attn_output", "ffn_down", "ffn_down_shexp", "experts", "attn_output_norm"}
_CLOSING |= {"layer_output_norm", "token_embd_norm", "output_norm"}
# ggml looks these up in a table of float16 values.
_TABLED = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")


class Use(NamedTuple):
    """A row of `CALL`."""

    name: str
    type: str
    input_op: str
    kind: int
    input: int
    output: int
    ids: int
    scores: int


@dataclass(eq=False)
class Module:
    path: str
    cls: str
    parent: "Module | None"
    inputs: Slots = field(default_factory=list)
    outputs: Slots = field(default_factory=list)


class Wiring:
    def __init__(self, calls: bytes, architecture: str) -> None:
        uses = [
            Use(*(text.decode(errors="replace") for text in row[:3]), *row[3:])
            for row in np.frombuffer(calls, CALL).tolist()
        ]
        self.paths = Paths(architecture, (use.name for use in uses))
        self.modules = [Module("", self.paths.root, None)]  # in order of entry
        self.input_rounding: dict[str, InputRounding] = {}
        self.rounded: dict[int, str] = {}  # float32 taps whose values went through a narrower type
        self.cache = max(
            (u.type for u in uses if u.kind == CallKind.ATTENTION), key=_coarseness, default="f32"
        )
        self._results = {use.name: use.output for use in uses if use.kind == CallKind.RESULT}
        self.logits = self._results.get("result_output", -1)
        self._blocks = {"": self.modules[0]}
        self._inside: dict[Module, list[int]] = {}  # the numbers of the uses in each block
        self._uses = [use for use in uses if use.kind in _CLASSES]
        for number, use in enumerate(self._uses):
            self._add_leaf(number, use)
        for block, numbers in self._inside.items():
            self._close(block, numbers)
        for module in self.modules:
            module.inputs = [slot for slot in module.inputs if slot[1] >= 0]
            module.outputs = [slot for slot in module.outputs if slot[1] >= 0]

    def _add_leaf(self, number: int, use: Use) -> None:
        role, path = role_of(use.name), self.paths.module(use.name)
        if use.kind == CallKind.MATRIX and role == "token_embd":  # a tied head
            path = self.paths.module("output")
        elif use.kind == CallKind.EXPERTS:
            path = path.rpartition(".")[0]
        parent = self._block(path.rpartition(".")[0])
        leaf = Module(
            path, _CLASSES[CallKind(use.kind)], parent, [("0", use.input)], [("0", use.output)]
        )
        if role == "token_embd" and use.kind == CallKind.LOOKUP:
            self.modules[0].inputs = [("input_ids", use.input)]
            if self.paths.architecture.startswith("gemma"):  # its embedding includes the scale
                leaf.outputs = [("0", self._uses[number + 1].input)]
        if use.kind == CallKind.EXPERTS:
            leaf.inputs += [("1", use.ids), ("2", use.scores)]
            routers = (
                m for m in reversed(self.modules) if m.parent is parent and m.cls == "Router"
            )
            if router := next(routers, None):
                router.outputs += [("1", use.scores), ("2", use.ids)]
        elif role == "ffn_gate_inp":
            leaf.cls = "Router"
        self.modules.append(leaf)
        self._note_rounding(use, leaf)
        block: Module | None = parent
        while block is not None:
            self._inside.setdefault(block, []).append(number)
            block = block.parent

    def _block(self, path: str) -> Module:
        """The module at a path, made on first use. A list of layers is never called."""
        if path not in self._blocks:
            outer, _, name = path.rpartition(".")
            parent = self._block(outer.rpartition(".")[0] if name.isdecimal() else outer)
            self._blocks[path] = Module(path, "Layer" if name.isdecimal() else "Block", parent)
            self.modules.append(self._blocks[path])
        return self._blocks[path]

    def _close(self, block: Module, numbers: list[int]) -> None:
        """Give a block the input and the output that its weights' uses show."""
        first, last = self._uses[numbers[0]], self._uses[numbers[-1]]
        following = self._uses[numbers[-1] + 1 :][:1]
        roles = [
            "experts" if u.kind == CallKind.EXPERTS else role_of(u.name) for u in (first, last)
        ]
        # With shared experts, the block's output is a sum that no weight reads.
        is_sum = roles[0] == "ffn_gate_inp" and roles[1] != "experts"
        output = last.output if roles[1] in _CLOSING and not is_sum else -1
        if following and role_of(following[0].name) in ("attn_output", "ffn_down") and output < 0:
            output = following[0].input
        if block.parent is None:
            block.outputs = [("logits", self.logits)] if self.logits >= 0 else [("0", output)]
            return
        if block.cls == "Layer":
            number = int(block.path.rpartition(".")[2])
            is_post_norm = roles[1] == "layer_output_norm"
            output = self._results.get(f"l_out-{number}", output if is_post_norm else -1)
            is_own_input = first.kind == CallKind.NORM or is_post_norm
            given = self._results.get(f"l_out-{number - 1}", first.input if is_own_input else -1)
        else:
            given = first.input
        block.inputs, block.outputs = [("0", given)], [("0", output)]

    def _note_rounding(self, use: Use, leaf: Module) -> None:
        if use.kind in (CallKind.MATRIX, CallKind.EXPERTS) and (group := _block_size(use.type)) > 1:
            # An expert rounds three products' inputs, which errs like one rounding to 7 bits.
            bits = 7 if use.kind == CallKind.EXPERTS else 8
            self.input_rounding[leaf.path] = InputRounding(bits=bits, group=group)
        if use.input_op in _TABLED:
            self.rounded[use.input] = "float16"
        if role_of(use.name) == "attn_output" and self.cache != "f32":
            self.rounded[use.input] = "bfloat16" if self.cache == "bf16" else "float16"
            if (group := _block_size(self.cache)) > 1 and leaf.parent is not None:
                bits = int(bits_per_value(self.cache))
                self.input_rounding[leaf.parent.path] = InputRounding(bits=bits, group=group)


def bits_per_value(type_name: str) -> float:
    """Of one of ggml's types, with its scales."""
    values, size = _sizes(type_name)
    return 8 * size / values


def _coarseness(type_name: str) -> tuple[float, bool]:
    return -bits_per_value(type_name), type_name == "bf16"


def _block_size(type_name: str) -> int:
    return _sizes(type_name)[0]


def _sizes(type_name: str) -> tuple[int, int]:
    """A block's values and bytes. A type that is newer than `gguf` counts as Q4_0."""
    types = gguf.GGMLQuantizationType
    return gguf.GGML_QUANT_SIZES[types.__members__.get(type_name.upper(), types.Q4_0)]
