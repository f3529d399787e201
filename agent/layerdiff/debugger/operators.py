"""Sees torch's functions and tensor methods, under the names by which model code calls them."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from layerdiff.capture.hooks import calls
from layerdiff.debugger.backward import BackwardCall, next_node
from layerdiff.debugger.choice import operator_name
from layerdiff.rerun.structure import tensors_in
from layerdiff_core.interrupts import pass_on_interrupt

# Attribute access, bookkeeping, changes of shape in place, and uninitialized memory.
_LEFT_OUT = re.compile(
    r"__[gs]et__|__deepcopy__|backward|grad|.*empty.*"
    r"|(requires_grad|detach|share_memory|resize|set|(un)?squeeze|t|transpose|as_strided)_"
)
_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|div|floordiv|mod|pow)__")
# These never read their first argument, which may be uninitialized.
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "setitem"})


class Observer(Protocol):
    records_forward: bool

    def sees_operators(self) -> bool: ...

    def choose_operator(self, name: str) -> str | None:
        """The name to record it under, or None to leave it out."""

    def follow_backward(self, call: BackwardCall, args: tuple[Any, ...], output: Any) -> None: ...


class OperatorMode(TorchFunctionMode):
    """With no observer it passes calls through. It may stay on other threads' stacks of modes."""

    observer: Observer | None = None

    def enter_here(self) -> bool:
        """Put this mode on the thread's stack. False if it is there already."""
        stack = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
        if any(mode is self for mode in stack):
            return False
        torch._C._push_on_torch_function_stack(self)
        return True

    def leave_here(self) -> None:
        """Take this mode off the thread's stack, and keep any that the host has entered since."""
        count = torch._C._len_torch_function_stack()
        for mode in reversed([torch._C._pop_torch_function_stack() for _ in range(count)]):
            if mode is not self:
                torch._C._push_on_torch_function_stack(mode)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, observer = kwargs or {}, self.observer
        if torch.compiler.is_compiling() or observer is None or not observer.sees_operators():
            return func(*args, **kwargs)
        name, in_place = _read_name(getattr(func, "__name__", ""))
        given = tensors_in((args, kwargs)) if name else []
        if all(isinstance(tensor, Parameter) for tensor in given):
            return func(*args, **kwargs)

        first_node, result = next_node(), None
        # An operator that writes to its inputs must be chosen before it runs, and the others
        # after, when it is known whether they computed anything.
        writes = in_place or bool(kwargs.get("inplace")) or kwargs.get("out") is not None
        if not writes:
            result = func(*args, **kwargs)
        computes = _has_floats(given) if writes else _is_computed(tensors_in(result), given)
        chosen = observer.choose_operator(name) if computes else None
        if chosen and observer.records_forward:
            read = (None, *args[1:]) if name in _OVERWRITING else args
            named = {key: value for key, value in kwargs.items() if key != "out"}
            with calls.OpenCall(chosen, name, read, named) as call:
                result = func(*args, **kwargs) if writes else result
                call.output = args[0] if name == "setitem" else result
        elif writes:
            result = func(*args, **kwargs)
        if chosen:
            observer.follow_backward(BackwardCall(chosen, name, first_node), args, result)
        return result


mode = OperatorMode()


@lru_cache(maxsize=1 << 12)
def _read_name(spelling: str) -> tuple[str, bool]:
    """The operator's name, or "" to leave it out; and whether it works in place."""
    spelling = spelling.partition(".")[0]  # an overload, such as add_.Tensor
    name = "" if _LEFT_OUT.fullmatch(spelling) else operator_name(spelling)
    return name, bool(_IN_PLACE.fullmatch(spelling))


def _has_floats(tensors: list[Tensor]) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def _is_computed(results: list[Tensor], given: list[Tensor]) -> bool:
    """False for views, and for arithmetic on masks and indices."""
    if not results or not _has_floats(results + given):
        return False
    try:
        memory = results[0].untyped_storage().data_ptr()
        return all(memory != tensor.untyped_storage().data_ptr() for tensor in given)
    except RuntimeError as error:  # sparse and wrapped tensors have no storage of their own
        pass_on_interrupt(error)
        return True
