"""Keeps markers from changing the bits of what inductor compiles.

A marker is one more reader of a tensor. That can stop a pattern from being fused, or force a
rounding that a fused kernel skips. So markers let go of their tensors while patterns are matched,
and afterwards take back only those that exist in memory anyway.
"""

import functools
import operator
import re
import sys
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from layerdiff.capture.hooks.compiled import markers
from layerdiff_core.config import settings

_aten = torch.ops.aten
_VIEWS = {
    _aten.view.default, _aten.reshape.default, _aten._unsafe_view.default, _aten.alias.default,
    _aten.detach.default, _aten.expand.default, _aten.unsqueeze.default, _aten.squeeze.dim,
    _aten.permute.default, _aten.slice.Tensor, _aten.select.int, operator.getitem,
}  # fmt: skip
_KERNELS = re.compile(
    r"aten::(\w*_)?(b|add|badd[b]?)?mm(_\w+)?$|(?!aten::|prims::|layerdiff::)\w+::"
)


def install() -> None:
    compile_fx: Any = sys.modules["torch._inductor.compile_fx"]
    run_passes = compile_fx._recursive_post_grad_passes

    @functools.wraps(run_passes)
    def without_markers(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if settings.compiled() == "all" or not any(map(_values_at, module.graph.nodes)):
            return run_passes(module, *args, **kwargs)
        with torch._inductor.config.patch(_Hiding(module).passes()):
            return run_passes(module, *args, **kwargs)

    compile_fx._recursive_post_grad_passes = without_markers


class _Hiding:
    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._held: dict[Node, list[Node | None]] = {}
        self._replaced: dict[str, str] = {}

    def passes(self) -> dict[str, Any]:
        config = torch._inductor.config
        first = _listed(config.post_grad_custom_pre_pass)
        last = _listed(config.post_grad_custom_post_pass)

        def before(graph: Graph) -> None:
            if graph is self._module.graph:
                self._let_go(graph)
            for theirs in first:
                theirs(graph)

        def after(graph: Graph) -> None:
            for theirs in last:
                theirs(graph)
            if graph is self._module.graph:
                self._take_back(graph)

        return {"post_grad_custom_pre_pass": before, "post_grad_custom_post_pass": after}

    def _let_go(self, graph: Graph) -> None:
        for node in graph.nodes:
            if (at := _values_at(node)) and not markers.is_dump(node.args[at + 1]):
                self._held[node] = [_unaliased(value) for value in node.args[at]]
                node.update_arg(at, [None] * len(self._held[node]))
        self._module._register_replace_node_hook(self._note)

    def _note(self, old: Node, new: str, user: Node) -> None:
        self._replaced[old.name] = new

    def _current_name(self, node: Node) -> str:
        name, replaced = node.name, dict(self._replaced) if node._erased else {}
        while name in replaced:
            name = replaced.pop(name)
        return name

    def _take_back(self, graph: Graph) -> None:
        self._module._unregister_replace_node_hook(self._note)
        by_name = {node.name: node for node in graph.nodes}
        kernels = [node for node in graph.nodes if _is_kernel(node)]
        ends = [node for node in graph.nodes if node.op in ("placeholder", "output")]
        stored = {_base(each) for node in kernels + ends for each in (node, *node.all_input_nodes)}
        for node, values in self._held.items():
            now = (by_name.get(self._current_name(value)) if value else None for value in values)
            kept = [value if value and _base(value) in stored else None for value in now]
            node.update_arg(_values_at(node), kept)


def _values_at(node: Node) -> int:
    """Where a marker's tensors are among its arguments, or 0 for any other node."""
    if _name(node.target) == "layerdiff::mark":
        return 1
    has_effects = node.target is torch.ops.higher_order.with_effects
    return 3 if has_effects and _name(node.args[1]) == "layerdiff::mark" else 0


def _is_kernel(node: Node) -> bool:
    """A matrix product or a custom operator, which reads and writes whole tensors in memory."""
    return bool(_KERNELS.match(_name(node.target)))


def _name(target: object) -> str:
    return str(target._schema.name) if isinstance(target, torch._ops.OpOverload) else ""


def _unaliased(node: Any) -> Any:
    while node is not None and node.target in (_aten.alias.default, _aten.detach.default):
        node = node.args[0]
    return node


def _base(node: Any) -> Any:
    while node.target in _VIEWS:
        node = node.args[0]
    return node


def _listed(setting: Any) -> list[Any]:
    """Inductor takes one pass, several, or None."""
    return list(setting) if isinstance(setting, (list, tuple)) else [setting] * bool(setting)
