"""The adapter for Hugging Face models and plain modules. It reads a call's own arguments."""

import weakref
from itertools import islice
from typing import Any

from torch.nn import Module, Parameter
from torch.nn.modules.loss import _Loss

from layerdiff.capture.model.adapter import Adapter, CapturedCall, Continuation, Feed, Keep, TopCall
from layerdiff.capture.model.inspection import (
    attributes_of,
    calling_frames,
    defines,
    locals_of,
    uncompiled,
)
from layerdiff.capture.model.models import outermost_owner
from layerdiff.capture.model.module_info import parameter_names
from layerdiff.capture.stream import writer
from layerdiff.engines.default.reading import read_call
from layerdiff.engines.default.replayed import ReplayedCall
from layerdiff_core.records import TokenFlag

_NEAREST_FRAMES = 17


class DefaultAdapter(Adapter):
    name = "default"

    def claims(self, module: Module) -> bool:
        return True

    def root_of(self, module: Module) -> Module | None:
        root = outermost_owner(module)
        return None if isinstance(root, _Loss) or _is_helper(root) else root

    def feed(self, call: TopCall) -> Feed | Continuation | None:
        given = (*call.args, *call.kwargs.values())
        if _is_helper(call.module) or (given and all(isinstance(n, Parameter) for n in given)):
            return None
        if isinstance(start := _start_of(call), Continuation):
            return start
        decoding = _note_generation() if defines(type(call.model.root), "generate") else 0
        if (feed := read_call(call.model, *start)) is not None:
            feed.decoding = decoding
        return feed

    def capture(self, call: TopCall, keep: Keep) -> CapturedCall | Continuation | None:
        if isinstance(start := _start_of(call), Continuation):
            return start
        return CapturedCall(ReplayedCall(call.model, *start, keep).feed)


def _start_of(call: TopCall) -> tuple[Module, dict[str, Any]] | Continuation:
    """Return the module whose call begins a pass and its arguments, unless a pass goes on."""
    model, module, root = call.model, call.module, call.model.root
    if module is not root and (arguments := _direct_forward(root)) is not None:
        # `root.forward(...)` bypasses the wrapper, so the first submodule to run begins the pass.
        first = model.notes.get("first part")
        if first is not None and first() not in (None, module):
            return Continuation(same_rows=True)
        model.notes["first part"] = weakref.ref(module)
        return root, arguments
    if module is not root and model.info(module).logits_width and "latest" in model.notes:
        return Continuation()
    return module, _named(module, call.args, call.kwargs)


def _note_generation() -> int:
    """If `generate` is calling, report its settings and return the flag for how it decodes."""
    for frame in islice(calling_frames(), _NEAREST_FRAMES):
        if "generation_config" in frame.f_code.co_varnames and (
            found := locals_of(frame).get("generation_config")
        ):
            settings = attributes_of(found)
            writer.current().note_generation(settings)
            samples = settings.get("do_sample") and settings.get("top_k") != 1
            is_greedy = not samples and settings.get("num_beams") in (None, 1)
            return int(TokenFlag.GREEDY if is_greedy else TokenFlag.SAMPLED)
    return 0


def _is_helper(module: Module) -> bool:
    """Torch's parametrizations and observers work on weights, before or between passes."""
    return type(module).__module__.startswith(("torch.nn.utils.", "torch.ao.quantization.obs"))


def _named(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = parameter_names(uncompiled(module))
    named = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)}
    return {key: value for key, value in (named | kwargs).items() if value is not None}


def _direct_forward(root: Module) -> dict[str, Any] | None:
    """The arguments of the root's `forward`, if that is what is calling."""
    for frame in islice(calling_frames(), _NEAREST_FRAMES):
        code = frame.f_code
        if code.co_name == "forward" and (values := locals_of(frame)).get("self") is root:
            names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
            return {name: values[name] for name in names if values.get(name) is not None}
    return None
