"""Probes at the linear layers and experts of a model that an engine compiles and keeps on disk.

The engine loads its graphs without tracing them, so a probe can hold nothing of this process.
Identical layers share a compiled graph, so a probe cannot store a name either. It finds its layer
by a tag tensor's address.
"""

import hashlib
import weakref
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from layerdiff.capture.hooks import passes
from layerdiff.capture.model.anatomy import is_linear, runs_experts
from layerdiff.capture.model.inspection import peek, wrapped_layer
from layerdiff.capture.state.threads import thread

_VERSION = 2  # of the operator and the hook, which cached graphs hold
_modules: dict[int, "weakref.ref[Module]"] = {}  # by the address of their tag
_have_run = False


class Place(NamedTuple):
    """A module to probe, and which of its sides."""

    path: str
    module: Module
    input: bool
    output: bool


def choose(root: Module, fuses_across: bool) -> list[Place]:
    """With `fuses_across`, leave out the sides where a probe would block the engine's fusions."""
    places, covered = [], set()
    for path, module in root.named_modules():
        # An adapter's wrapper multiplies by its layer's weight without calling that layer.
        layer = wrapped_layer(module)
        if module in covered:
            continue
        covered.add(layer)
        if is_linear(layer):
            takes_input = not (fuses_across and _quantizes_input(layer))
            takes_output = not (fuses_across and _sums_over_ranks(layer))
            if takes_input or takes_output:
                places.append(Place(path, module, takes_input, takes_output))
        elif runs_experts(layer) and _returns_kernel_output(layer, fuses_across):
            places.append(Place(path, module, input=False, output=True))
    return places


def digest(places: list[Place]) -> str:
    """For the key of the engine's compile cache."""
    sides = [(place.path, place.input, place.output) for place in places]
    return hashlib.sha256(repr((_VERSION, sides)).encode()).hexdigest()[:16]


def add(places: list[Place], device: torch.device) -> None:
    global _have_run
    _operator()
    order, _have_run = torch.zeros(1, device=device), False
    for place in places:
        tag = torch.zeros(1, device=device)
        _modules[tag.data_ptr()] = weakref.ref(place.module)
        vars(place.module)["_layerdiff_probe"] = (tag, order, place.input, place.output)
        place.module.register_forward_hook(_hook)


def have_run() -> bool:
    """Whether a probed module has run since `add`. A stock graph from a cache runs no probe."""
    return _have_run


def _quantizes_input(layer: Module) -> bool:
    return any("scale" in name for name, _ in layer.named_parameters(recurse=False))


def _sums_over_ranks(layer: Module) -> bool:
    return peek(layer, "reduce_results") is not None and peek(layer, "tp_size", 1) > 1


def _returns_kernel_output(experts: Module, fuses_across: bool) -> bool:
    """A probe after further arithmetic would round a value that the compiler keeps in float32."""
    parts = {name for name, _ in experts.named_children()}
    layout = peek(peek(experts, "moe_config"), "moe_parallel_config")
    is_summed = any(peek(layout, name, 1) > 1 for name in ("tp_size", "ep_size"))
    return (
        parts <= {"gate", "router", "routed_experts"}
        and peek(experts, "routed_scaling_factor", 1) == 1
        and not (fuses_across and is_summed)
    )


def _hook(module: Any, args: tuple[Any, ...], output: Any) -> None:
    global _have_run
    if not torch.compiler.is_compiling():  # an eager call is recorded like any other
        _have_run = True
        return
    tag, order, takes_input, takes_output = module._layerdiff_probe
    before = args[0] if takes_input and args and isinstance(args[0], Tensor) else None
    after = output[0] if isinstance(output, tuple) else output
    after = after if takes_output and isinstance(after, Tensor) else None
    torch.ops.layerdiff.probe.default(before, after, tag, order)


def _run(before: Tensor | None, after: Tensor | None, tag: Tensor, order: Tensor) -> None:
    global _have_run
    _have_run = True
    if thread.tape and (module := _modules[tag.data_ptr()]()) is not None:
        passes.record_probe(module, (before,), {}, after)


@cache
def _operator() -> None:
    # Each probe claims to write to `order`, so the compiler neither drops nor reorders them.
    schema = "(Tensor? before, Tensor? after, Tensor tag, Tensor(a!) order) -> ()"
    torch.library.define("layerdiff::probe", schema)
    torch.library.impl("layerdiff::probe", "CompositeExplicitAutograd", _run)
    torch.library.register_fake("layerdiff::probe", lambda *_: None)
