"""The values that dynamo traces, in the form in which a marker carries them."""

from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.tensor import SymNodeVariable

from layerdiff.capture.hooks.compiled.markers import EAGER, OPAQUE, Hole
from layerdiff.capture.stream.unseen import report_unseen

DEPTH = 4  # of tuples and dicts around tensors


def skeleton_of(value: Any, tensors: list[Any], exact: bool = False, depth: int = DEPTH) -> object:
    """A traced value as plain containers, with a hole for each tensor that goes into `tensors`.

    With `exact`, numbers and text must keep their values, at the price of a guard on each.
    """
    if isinstance(value, variables.LazyVariableTracker):
        # Looking at a value makes dynamo guard on it, so only look where tensors can be.
        if not (exact or value.is_realized()):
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
        return tuple(skeleton_of(item, tensors, exact, depth - 1) for item in value)
    if depth and isinstance(value, dict):
        return {key: skeleton_of(item, tensors, exact, depth - 1) for key, item in value.items()}
    if exact and isinstance(value, SymNodeVariable):
        return value.evaluate_expr()
    if isinstance(value, variables.ConstantVariable):
        return value.value
    return None if value is None or isinstance(value, SymNodeVariable) else OPAQUE


def _is_plain(example: torch.Tensor) -> bool:
    return (
        isinstance(example, torch._subclasses.FakeTensor)
        and example.layout is torch.strided
        and not example.is_nested
    )


def detached(tx: Any, tensor: Any) -> Any:
    """The marker has no backward formula, and must add none to the model's."""
    return (tensor.call_method(tx, "detach", [], {}) if tensor.requires_grad else tensor).as_proxy()
