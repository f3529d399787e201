"""What an operator's schema says about it."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from layerdiff.rerun.copies import has_own_operators
from layerdiff.rerun.structure import tensors_in

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "_reshape_alias", "unsafe_split", "unsafe_chunk"})


class Facts(NamedTuple):
    name: str  # without namespace or overload
    family: str  # "aten.add"
    label: str  # "aten.add.Tensor"
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    outs: tuple[str, ...]  # written, and never read
    is_aten: bool
    is_view: bool
    is_composite: bool
    leaves_unwritten: bool


@cache
def facts(op: Any) -> Facts:
    schema = op._schema
    name = schema.name.partition("::")[2]
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    aliases = not written and any(a.alias_info for a in schema.arguments)
    is_aten = op.namespace == "aten"
    # `to` aliases its input only when there is nothing to convert.
    is_view = (aliases and name != "to") or name in _UNDECLARED_VIEWS
    return Facts(
        name=name,
        family=f"{op.namespace}.{name}",
        label=str(op),
        parameters=tuple(a.name for a in schema.arguments),
        written=tuple(a.name for a in written),
        outs=tuple(a.name for a in written if a.kwarg_only and is_aten),
        is_aten=is_aten,
        is_view=is_view or torch.Tag.inplace_view in op.tags,
        is_composite=is_aten and not is_view and has_kernel(op, "CompositeImplicitAutograd"),
        leaves_unwritten=name.startswith(("empty", "new_empty")),
    )


def has_kernel(op: Any, key: str) -> bool:
    name = op.name()
    return bool(
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(facts(op).parameters, args, strict=False)) | kwargs


def written_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    known = facts(op)
    if "running_mean" in known.parameters and "backward" not in known.name:
        given = by_name(op, args, kwargs)  # batch norm updates these without declaring it
        extra = [given.get("running_mean"), given.get("running_var")] * bool(given.get("training"))
        return tensors_in([*map(given.get, known.written), *extra])
    return tensors_in([*map(by_name(op, args, kwargs).get, known.written)]) if known.written else []


class KernelMode(TorchDispatchMode):
    """Sees the operators that have kernels.

    Under inference mode a dispatch mode is handed `linear` where otherwise it gets `addmm`.
    Taking such operators apart here gives the same names either way.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):  # such as flex attention
            return func(*args, **kwargs)
        if facts(func).is_composite and not _has_own_kernel(func, args):
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        return self.run(func, args, kwargs)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _has_own_kernel(op: Any, args: tuple[Any, ...]) -> bool:
    tensors = tensors_in(args)
    if any(t.is_nested or t.is_quantized or t.layout != torch.strided for t in tensors):
        return True
    if any(map(has_own_operators, tensors)):
        return True
    keys = {torch._C._dispatch_key_for_device(t.device.type) for t in tensors}
    return any(has_kernel(op, key) for key in keys)
