"""Puts a marker before and after each module call that torch.compile traces.

Markers are added to the graph directly. Tracing Python to add them would guard on each module's
identity, and layers that share one compiled graph would then recompile until dynamo gave up.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import exc, variables
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable
from torch.nn import Module

from layerdiff.capture import compiled, graph_markers
from layerdiff.capture.graph_markers import EAGER, OPAQUE, Hole, Marker
from layerdiff.capture.state import thread
from layerdiff.capture.unseen import report_unseen
from layerdiff_core import settings
from layerdiff_core.notices import warn_once

DEPTH = 3  # of tuples and dicts around tensors


@dataclass
class Graph:
    """What is known of the graph that is being traced."""

    token: Any = None  # each marker reads the last one's, or inductor would reorder them
    depth: int = 0  # of marked calls
    hidden: bool = False  # the call being traced has no markers, and so its parts have none


def install() -> None:
    original = UnspecializedNNModuleVariable.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        graph = vars(tx.output).setdefault("layerdiff_graph", Graph())
        if graph.hidden or self.source is None:  # one made on the spot has no path
            return original(self, tx, args, kwargs)
        if not _mark(tx, graph, self, (args, kwargs), entering=True):
            graph.hidden = compiled.may_record(self.value)
            try:
                return original(self, tx, args, kwargs)
            finally:
                graph.hidden = False
        try:
            result = original(self, tx, args, kwargs)
        except getattr(exc, "ObservedException", ()):  # the traced code may catch it and go on
            _mark(tx, graph, self, None, entering=False)
            raise
        _mark(tx, graph, self, result, entering=False)
        return result

    UnspecializedNNModuleVariable.call_function = call_function  # type: ignore[method-assign]


def _mark(tx: Any, graph: Graph, module: Any, value: object, entering: bool) -> bool:
    try:
        if entering and not _is_wanted(tx.output, module.value):
            return False
        tensors: list[Any] = []
        skeleton = _skeleton(value, tensors, DEPTH + entering)
        if entering and not graph.depth and thread.tape is None and _hides_state(skeleton):
            report_unseen(
                "A compiled function calls the model with a cache, which hides whose tokens it is "
                "fed, so those passes are not recorded.",
                "Compile the model itself, as in torch.compile(model), to record them.",
            )
            return False
        source, code = module.source.name, tx.output.root_tx.f_code
        expression = compile(source if isinstance(source, str) else source(), "<module>", "eval")
        place = (code.co_filename, code.co_name)
        marker = Marker(place, expression, entering, graph.token is None, skeleton)
        arguments = (graph.token, [_detached(tx, t) for t in tensors], graph_markers.add(marker))
        graph.token = tx.output.create_proxy(
            "call_function", graph_markers.operator(), arguments, {}
        )
        with tx.fake_mode:
            graph.token.node.meta["example_value"] = graph_markers.new_token()
    except Exception as error:
        report_unseen(f"Layers inside torch.compile could not be recorded ({error!r}).", EAGER)
        return False
    graph.depth += 1 if entering else -1
    warn_once(
        "compiled",
        "Recording inside torch.compile. Kernels are not fused across modules, which can change "
        "rounding. LAYERDIFF_COMPILED=0 leaves compiled graphs as they are.",
    )
    return True


def _hides_state(call: Any) -> bool:
    args, kwargs = call
    return any(value is OPAQUE for value in (*args, *kwargs.values()))


def _is_wanted(output: Any, module: Module) -> bool:
    if output.export or torch.compiler.is_exporting() or not compiled.may_record(module):
        return False
    if obstacle := _obstacle(output):
        report_unseen(f"Layers {obstacle[0]} are not recorded.", obstacle[1])
    return obstacle is None


def _obstacle(output: Any) -> tuple[str, str] | None:
    """Where a marker would fail or change how the model runs: what goes unseen, and the fix."""
    if not settings.flag("COMPILED"):
        return "inside torch.compile", "Unset LAYERDIFF_COMPILED to record them."
    backend = output.compiler_fn
    name = getattr(backend, "__name__", "")
    if name in torch._dynamo.list_backends(exclude_tags=()) and not re.search(
        "eager|inductor", name
    ):
        return f'compiled by the "{name}" backend', 'Use backend="inductor" to record them.'
    options = getattr(backend, "config", None)
    default = torch._inductor.config.triton.cudagraphs
    graphed = options.get("triton.cudagraphs", default) if isinstance(options, dict) else False
    if graphed and torch.cuda.is_available():
        return (
            "that torch.compile replays as CUDA graphs",
            'Use mode="default" or "max-autotune-no-cudagraphs" to record them.',
        )
    if getattr(output, "package", None) is not None:
        return "in graphs that are compiled ahead of time", EAGER
    if getattr(torch._dynamo.config, "nested_graph_breaks", False):
        return "compiled with nested_graph_breaks", EAGER
    if (
        output.current_tracer is not output.root_tracer
        or torch._C._functorch.peek_interpreter_stack() is not None
    ):
        return "inside a compiled checkpoint, cond, vmap or the like", EAGER
    return None


def _skeleton(value: Any, tensors: list[Any], depth: int) -> object:
    """A traced value as plain containers, with a hole for each tensor that goes into `tensors`."""
    if isinstance(value, variables.LazyVariableTracker):
        # Looking at a value makes dynamo guard on it, so only look where tensors can be.
        if not value.is_realized():
            kind = value.peek_type()
            if not issubclass(kind, torch.Tensor | tuple | list):
                return None if kind in (type(None), bool, int, float, str) else OPAQUE
        value = value.realize()
    if isinstance(value, variables.TensorVariable):
        if not _is_plain(value.as_proxy().node.meta["example_value"]):
            report_unseen("Tensor subclasses inside torch.compile are not recorded.", EAGER)
            return None
        tensors.append(value)
        return Hole(len(tensors) - 1)
    # A subclass of dict or tuple, such as Hugging Face's outputs, keeps its items one level down.
    for inner in ("_base_vt", "_dict_vt", "_tuple_vt"):
        if getattr(value, inner, None) is not None:
            value = getattr(value, inner)
    if isinstance(value, variables.BaseListVariable):
        value = value.items
    elif isinstance(value, variables.ConstDictVariable):
        items = ((key.vt, item) for key, item in value.items.items())
        value = {key.as_python_constant(): item for key, item in items if key.is_python_constant()}
    if depth and isinstance(value, list | tuple):
        return tuple(_skeleton(item, tensors, depth - 1) for item in value)
    if depth and isinstance(value, dict):
        return {key: _skeleton(item, tensors, depth - 1) for key, item in value.items()}
    if isinstance(value, variables.ConstantVariable):
        return value.value
    return None if value is None or isinstance(value, variables.SymNodeVariable) else OPAQUE


def _is_plain(example: torch.Tensor) -> bool:
    return (
        isinstance(example, torch._subclasses.FakeTensor)
        and example.layout is torch.strided
        and not example.is_nested
    )


def _detached(tx: Any, tensor: Any) -> Any:
    """The marker has no backward formula, and must add none to the model's."""
    return (tensor.call_method(tx, "detach", [], {}) if tensor.requires_grad else tensor).as_proxy()
