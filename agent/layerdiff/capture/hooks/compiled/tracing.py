"""Puts a marker before and after each module call that torch.compile traces.

Markers are added to the graph directly. Tracing Python to add them would guard on each module's
identity, and layers that share one compiled graph would then recompile until dynamo gave up.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dynamo import exc, variables
from torch._dynamo.variables.functions import BaseUserFunctionVariable
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from layerdiff.capture.hooks.compiled import graph_safe, guard, markers
from layerdiff.capture.hooks.compiled.markers import EAGER, OPAQUE, Marker, Route
from layerdiff.capture.hooks.compiled.values import detached, skeleton_of
from layerdiff.capture.model import models
from layerdiff.capture.model.anatomy import is_linear
from layerdiff.capture.state.threads import thread
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff_core.config import settings
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once


@dataclass
class Graph:
    """What is known of the graph that is being traced."""

    token: Any = None  # each marker reads the last one's, or inductor would reorder them
    depth: int = 0  # of marked calls
    hidden: bool = False  # the call being traced has no markers, and so its parts have none


def install() -> None:
    call_module = UnspecializedNNModuleVariable.call_function
    call_method = variables.UserMethodVariable.call_function

    def marked_module(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        graph = _graph(tx)
        # A module that is made on the spot has no source, and no path either.
        if graph.hidden or self.source is None or not guard.may_record(self.value):
            return call_module(self, tx, args, kwargs)
        if not _marks_every_module(tx.output) and not _begins_pass(graph, self.value):
            result = call_module(self, tx, args, kwargs)
            if is_linear(self.value):
                _mark_module(tx, self, markers.probe, (args, kwargs, result))
            return result
        if not _mark_module(tx, self, markers.enter, (args, kwargs)):
            graph.hidden = True
            try:
                return call_module(self, tx, args, kwargs)
            finally:
                graph.hidden = False
        graph.depth += 1
        try:
            result = call_module(self, tx, args, kwargs)
        except getattr(exc, "ObservedException", ()):  # the traced code may catch it and go on
            _mark_module(tx, self, markers.leave, None)
            raise
        finally:
            graph.depth -= 1
        _mark_module(tx, self, markers.leave, result)
        return result

    def marked_method(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.fn in graph_safe.methods and not _graph(tx).hidden and guard.may_record(None):
            _mark_method(tx, self, args, kwargs)
        return call_method(self, tx, args, kwargs)

    UnspecializedNNModuleVariable.call_function = marked_module  # type: ignore[method-assign]
    variables.UserMethodVariable.call_function = marked_method  # type: ignore[method-assign]


def _marks_every_module(output: Any) -> bool:
    """A backend that fuses no kernels keeps its bits wherever a marker stands."""
    return settings.compiled() == "all" or "eager" in getattr(output.compiler_fn, "__name__", "")


def _begins_pass(graph: Graph, module: Any) -> bool:
    owner = models.known_owner(module)
    return not graph.depth and (thread.tape is None or (owner is not None and owner.root is module))


def _graph(tx: Any) -> Graph:
    graph: Graph = vars(tx.output).setdefault("layerdiff_graph", Graph())
    return graph


def _mark_module(tx: Any, module: Any, action: Callable[..., None], value: object) -> bool:
    try:
        if not _can_mark(tx.output):
            return False
        tensors: list[Any] = []
        skeleton = skeleton_of(value, tensors)
        begins_pass = action is markers.enter and not _graph(tx).depth and thread.tape is None
        if begins_pass and _hides_state(skeleton):
            report_unseen(
                "A compiled function calls the model with a cache, which hides whose tokens it is "
                "fed, so those passes are not recorded.",
                "Compile the model itself, as in torch.compile(model), to record them.",
            )
            return False
        source, code = module.source.name, tx.output.root_tx.f_code
        expression = compile(source if isinstance(source, str) else source(), "<module>", "eval")
        route = Route((code.co_filename, code.co_name), expression)
        _add_marker(tx, partial(action, route), skeleton, tensors)
    except Exception as error:
        pass_on_interrupt(error)
        markers.report_failure(error)
        return False
    return True


def _mark_method(tx: Any, method: Any, args: Any, kwargs: Any) -> None:
    try:
        if not _can_mark(tx.output):
            return
    except Exception as error:
        pass_on_interrupt(error)
        markers.report_failure(error)
        return
    # A function in place of a dumped value has to be traced now, or never.
    args = [
        item.call_function(tx, [], {}) if isinstance(item, BaseUserFunctionVariable) else item
        for item in args
    ]
    try:
        tensors: list[Any] = []
        skeleton = skeleton_of((args, kwargs), tensors, exact=True)
        action = partial(markers.call_method, partial(method.fn, method.obj.value))
        _add_marker(tx, action, skeleton, tensors)
    except Exception as error:
        pass_on_interrupt(error)
        markers.report_failure(error)


def _add_marker(tx: Any, action: Callable[[Any], None], skeleton: Any, tensors: list[Any]) -> None:
    graph = _graph(tx)
    number = markers.add(Marker(action, skeleton, is_first=graph.token is None))
    on_gpu = _replays_graphs(tx.output)  # a tensor on the CPU would turn those graphs off
    arguments = (graph.token, [detached(tx, tensor) for tensor in tensors], number, on_gpu)
    graph.token = tx.output.create_proxy("call_function", markers.operator(), arguments, {})
    with tx.fake_mode:
        graph.token.node.meta["example_value"] = markers.new_token(*arguments)
    if settings.compiled() == "all":
        warn_once(
            "compiled",
            "LAYERDIFF_COMPILED=all keeps kernels from being fused across modules, which can "
            "change rounding.",
        )


def _replays_graphs(output: Any) -> bool:
    options = getattr(output.compiler_fn, "config", None)
    default = torch._inductor.config.triton.cudagraphs
    graphed = options.get("triton.cudagraphs", default) if isinstance(options, dict) else False
    return bool(graphed) and torch.cuda.is_initialized()


def _hides_state(call: Any) -> bool:
    args, kwargs = call
    return any(value is OPAQUE for value in (*args, *kwargs.values()))


def _can_mark(output: Any) -> bool:
    if output.export or torch.compiler.is_exporting():
        return False
    if obstacle := _obstacle(output):
        report_unseen(f"Layers {obstacle[0]} are not recorded.", obstacle[1])
    return obstacle is None


def _obstacle(output: Any) -> tuple[str, str] | None:
    """Where a marker would fail or change how the model runs: what goes unseen, and the fix."""
    if settings.compiled() == "off":
        return "inside torch.compile", "Unset LAYERDIFF_COMPILED to record them."
    backend = output.compiler_fn
    name = getattr(backend, "__name__", "")
    if name in torch._dynamo.list_backends(exclude_tags=()) and not re.search(
        "eager|inductor", name
    ):
        return f'compiled by the "{name}" backend', 'Use backend="inductor" to record them.'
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
