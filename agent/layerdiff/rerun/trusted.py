"""The implementation of an operator that a reference run may rely on."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from layerdiff.rerun.schemas import COMPOSITE, facts, has_kernel

Kernel = Callable[..., Any]
_Function = TypeVar("_Function", bound=Kernel)

_registered: dict[str, Kernel] = {}  # by "namespace.name" or "namespace.name.overload"
_REPLACED = re.compile(r"^CPU: .*\[ boxed unboxed \]\nCPU \(inactive\)", re.MULTILINE)  # from C++


@overload
def register_reference(op: Any) -> Callable[[_Function], _Function]: ...
@overload
def register_reference(op: Any, reference: _Function) -> _Function: ...
@overload
def register_reference(op: Any, reference: None) -> None: ...
def register_reference(op: Any, reference: Any = ...) -> Any:
    """Give an operator a reference with the same arguments, or remove it with None.

    `op` is `torch.ops.lib.name`, one of its overloads, a `torch.library.custom_op`, or
    "lib::name". With no `reference`, this is a decorator.
    """
    name = str(getattr(op, "_opoverload", op)).strip().replace("::", ".").removeprefix("torch.ops.")
    if not re.fullmatch(r"\w+\.\w+(\.\w+)?", name):
        raise ValueError(f'{op!r} does not name an operator. Give torch.ops.lib.op or "lib::op".')
    if reference is ...:
        return partial(register_reference, op)
    if reference is None:
        _registered.pop(name, None)
    elif callable(reference):
        _registered[name] = reference
    else:
        raise TypeError(f"The reference for {name} is {reference!r}. Give a function.")
    return reference


def registered_reference(op: Any) -> Kernel | None:
    if not _registered:
        return None
    return _registered.get(str(op)) or _registered.get(str(op.overloadpacket))


def is_overridden(op: Any) -> bool:
    """Whether someone has replaced this aten operator's CPU kernel."""
    key = f"{op.name().replace('::', '/')}/CPU"
    return facts(op).is_aten and (key in torch.library._impls or _replaced_natively(op))


def other_routes(op: Any) -> Iterator[Kernel]:
    """Ways to an overridden operator's result that avoid its kernel.

    Calling it on the CPU in float64 would only run the same wrong code again.
    """
    if has_kernel(op, "CompositeImplicitAutograd"):
        yield partial(op._op_dk, COMPOSITE)
    known = facts(op)
    inputs = tuple(name for name in known.parameters if name not in known.outs)
    for sibling in _siblings(known.name.removesuffix("_")):
        theirs = facts(sibling)
        takes_the_same = theirs.parameters == inputs + theirs.outs
        if not takes_the_same or _types(sibling, inputs) != _types(op, inputs):
            continue
        # An `out` overload with no CPU kernel of its own is generated, and calls the plain one.
        if theirs.outs and has_kernel(sibling, "CPU") and not is_overridden(sibling):
            yield partial(_through_out, op, sibling)
    if known.name in ("mm", "bmm"):
        yield _numpy_product
    from torch._decomp import decomposition_table

    if op in decomposition_table:
        yield decomposition_table[op]
    explicit = "CompositeExplicitAutograd"
    if has_kernel(op, explicit):
        yield partial(op._op_dk, getattr(torch._C.DispatchKey, explicit))


@cache
def _replaced_natively(op: Any) -> bool:
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    return bool(_REPLACED.search(torch._C._dispatch_dump(op.name())))


def _siblings(name: str) -> list[Any]:
    packet: Any = getattr(torch.ops.aten, name, None)
    return [getattr(packet, each) for each in packet.overloads()] if packet else []


def _types(op: Any, names: tuple[str, ...]) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments if argument.name in names]


def _through_out(op: Any, sibling: Any, *args: Any, **kwargs: Any) -> Any:
    names = facts(sibling).outs
    if facts(op).written:
        return sibling(*args, **kwargs, **{names[0]: args[0]})
    # The meta kernel tells the results' shapes and dtypes without computing anything.
    with torch._C._DisableTorchDispatch():
        shapes = op(*(a.to("meta") if isinstance(a, Tensor) else a for a in args), **kwargs)
    shapes = shapes if isinstance(shapes, tuple) else (shapes,)
    outs = [torch.empty(like.shape, dtype=like.dtype, device="cpu") for like in shapes]
    return sibling(*args, **kwargs, **dict(zip(names, outs, strict=True)))


def _numpy_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    exact = torch.float64 if left.is_floating_point() else left.dtype
    with torch._C._DisableTorchDispatch():
        product = torch.from_numpy(left.to(exact).numpy() @ right.to(exact).numpy()).to(left.dtype)
    return product.clone() if out is None else out.resize_(product.shape).copy_(product)
