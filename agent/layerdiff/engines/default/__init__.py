"""The adapter for Hugging Face models and plain modules. It reads a call's own arguments."""

import weakref
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.loss import _Loss

from layerdiff.capture.model.adapter import Adapter, CapturedCall, Continuation, Feed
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

if TYPE_CHECKING:
    from layerdiff.capture.model.models import Model

_NEAREST_FRAMES = 17


class DefaultAdapter(Adapter):
    name = "default"

    def claims(self, module: Module) -> bool:
        return True

    def root_of(self, module: Module) -> Module | None:
        root = outermost_owner(module)
        return None if isinstance(root, _Loss) or _is_helper(root) else root

    def feed(
        self, model: "Model", module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Feed | Continuation | None:
        given = (*args, *kwargs.values())
        if _is_helper(module) or (given and all(isinstance(each, Parameter) for each in given)):
            return None
        call = _call(model, module, args, kwargs)
        if isinstance(call, Continuation):
            return call
        if defines(type(model.root), "generate") and not writer.current().knows_generation:
            _note_generation()
        return read_call(model, *call)

    def capture(
        self,
        model: "Model",
        module: Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        keep: Callable[[Tensor], Tensor],
    ) -> CapturedCall | Continuation | None:
        call = _call(model, module, args, kwargs)
        return call if isinstance(call, Continuation) else ReplayedCall(model, *call, keep)


def _call(
    model: "Model", module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Module, dict[str, Any]] | Continuation:
    """The module whose call begins a pass, and its arguments."""
    root = model.root
    if module is not root and (arguments := _direct_forward(root)) is not None:
        # `root.forward(...)` passes no wrapper, so its first part to run stands for its start.
        first = model.notes.get("first part")
        if first is not None and first() not in (None, module):
            return Continuation(same_rows=True)
        model.notes["first part"] = weakref.ref(module)
        return root, arguments
    if module is not root and model.info(module).logits_width and "latest" in model.notes:
        return Continuation()
    return module, _named(module, args, kwargs)


def _note_generation() -> None:
    for frame in islice(calling_frames(), _NEAREST_FRAMES):
        if "generation_config" in frame.f_code.co_varnames and (
            found := locals_of(frame).get("generation_config")
        ):
            writer.current().note_generation(attributes_of(found))
            return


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
