"""Probes at the linear layers of a model that an engine compiles and keeps on disk.

The engine loads its graphs without tracing them, so a probe can hold nothing of this process.
Like layers share one graph, so it can hold no name either. A tensor of the layer's own names it.
"""

import hashlib
import weakref
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from layerdiff.capture.hooks import passes
from layerdiff.capture.model.anatomy import is_linear
from layerdiff.capture.model.inspection import peek
from layerdiff.capture.state.threads import thread

_VERSION = 1  # of the operator and the hook, which cached graphs hold
_modules: dict[int, "weakref.ref[Module]"] = {}  # by the address of their tag


class Sides(NamedTuple):
    input: bool
    output: bool


def add_probes(root: Module, device: torch.device, fuses_across: bool) -> str:
    """Returns a digest of the probes, for the key of the engine's compile cache."""
    _operator()
    order, placed = torch.zeros(1, device=device), []
    for path, module in root.named_modules():
        if is_linear(module) and any(sides := _sides(module, fuses_across)):
            tag = torch.zeros(1, device=device)
            _modules[tag.data_ptr()] = weakref.ref(module)
            vars(module)["_layerdiff_probe"] = (tag, order, *sides)
            module.register_forward_hook(_hook)
            placed.append((path, sides))
    return hashlib.sha256(repr((_VERSION, placed)).encode()).hexdigest()[:16]


def _sides(module: Module, fuses_across: bool) -> Sides:
    """A probe would block the fusions that an engine makes across these two boundaries."""
    if not fuses_across:
        return Sides(True, True)
    names = [name for name, _ in module.named_parameters(recurse=False)]
    quantizes_input = any("scale" in name for name in names)
    sums_over_ranks = peek(module, "reduce_results") is not None and peek(module, "tp_size", 1) > 1
    return Sides(not quantizes_input, not sums_over_ranks)


def _hook(module: Any, args: tuple[Any, ...], output: Any) -> None:
    if torch.compiler.is_compiling():  # an eager call is recorded like any other
        tag, order, takes_input, takes_output = module._layerdiff_probe
        before = args[0] if takes_input and args and isinstance(args[0], Tensor) else None
        after = output[0] if isinstance(output, tuple) else output
        after = after if takes_output and isinstance(after, Tensor) else None
        torch.ops.layerdiff.probe.default(before, after, tag, order)


def _run(before: Tensor | None, after: Tensor | None, tag: Tensor, order: Tensor) -> None:
    if thread.tape and (module := _modules[tag.data_ptr()]()) is not None:
        passes.record_probe(module, (before,), {}, after)


@cache
def _operator() -> None:
    # Each probe claims to write to `order`, so the compiler neither drops nor reorders them.
    schema = "(Tensor? before, Tensor? after, Tensor tag, Tensor(a!) order) -> ()"
    torch.library.define("layerdiff::probe", schema)
    torch.library.impl("layerdiff::probe", "CompositeExplicitAutograd", _run)
    torch.library.register_fake("layerdiff::probe", lambda *_: None)
