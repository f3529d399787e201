"""Shallow copies of modules, for a rerun to use as it likes. They share weights, but no hooks."""

import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList

from layerdiff.capture.hooks import observers
from layerdiff.rerun.structure import Convert
from layerdiff_core.interrupts import pass_on_interrupt

_MACHINERY = frozenset(vars(Module())) | {"_compiled_call_impl", "_call_impl", observers.ATTRIBUTE}
_HOOK_TABLES = tuple(
    name for name, v in vars(Module()).items() if isinstance(v, dict) and "hook" in name
)
_CLOSURE_DEPTH = 8

_PARALLEL_HOOKS = (
    "torch.distributed",
    "transformers.distributed",
    "transformers.integrations.tensor_parallel",
)

State = dict[int, dict[str, Any]]  # by the id of a module: its attributes and buffers


def refusal(module: Module) -> str:
    """Why this module must not be run twice, if so. Its effects would escape the sandbox."""
    if type(module).__name__ == "OptimizedModule" or vars(module).get("_compiled_call_impl"):
        return "it is compiled"
    from_engine = type(module).__module__.startswith(("vllm.", "sglang."))
    if from_engine and ("kv_cache" in vars(module) or type(module).__name__ == "RadixAttention"):
        return "it updates the engine's KV cache"
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if any(hook_home(hook).startswith(_PARALLEL_HOOKS) for hook in hooks):
        return "it communicates with other ranks"
    return ""


def hook_home(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def hooks_of(module: Module, wanted: Callable[[str], bool]) -> tuple[list[Any], list[Any]]:
    """Pre-hooks and forward hooks from wanted packages, each with whether it takes keywords."""

    def listed(table: str) -> list[Any]:
        with_kwargs = getattr(module, f"{table}_with_kwargs")
        hooks = getattr(module, table).items()
        return [(hook, key in with_kwargs) for key, hook in hooks if wanted(hook_home(hook))]

    return listed("_forward_pre_hooks"), listed("_forward_hooks")


def state_of(module: Module) -> State:
    """What a call may change: the module's own attributes, and those of a child such as a KV
    cache, which is used through methods and never called."""
    holders = (
        child
        for child in module.children()
        if type(child).forward is Module.forward and not isinstance(child, ModuleList | ModuleDict)
    )
    return {id(each): _own_state(each) for each in (module, *holders)}


def _own_state(module: Module) -> dict[str, Any]:
    state = {name: value for name, value in vars(module).items() if name not in _MACHINERY}
    return state | {"_buffers": module._buffers}


class StandIns:
    """Stand-ins for `source` and all below it. `real` is the tree that ran, with the same names.

    Calling one goes to `on_call(stand_in, real module or None, *args, **kwargs)`.
    """

    def __init__(
        self, source: Module, real: Module, state: State, on_call: Callable[..., Any]
    ) -> None:
        self._state, self._on_call = state, on_call
        self._made: dict[int, Module] = {}
        self.pairs: list[tuple[Module, Module | None]] = []  # each with its real counterpart
        self.root = self._build(source, real)
        for stand_in in self._made.values():
            attributes = vars(stand_in)
            for name, value in attributes.items():
                if name != "_call_impl" and callable(value):
                    attributes[name] = self.redirect(value)

    def _build(self, source: Module, real: Module | None) -> Module:
        if id(source) in self._made:
            return self._made[id(source)]
        if isinstance(source, torch.jit.ScriptModule):
            return source
        stand_in = self._made[id(source)] = object.__new__(type(source))
        self.pairs.append((stand_in, real))
        attributes = vars(stand_in)
        attributes.update(vars(source), _buffers=dict(source._buffers))
        attributes.update(self._state.get(id(source), ()))
        attributes.update({name: OrderedDict() for name in _HOOK_TABLES})
        attributes["_parameters"] = dict(source._parameters)
        # `Module.__call__` calls this attribute, so a stand-in skips all hooks and observers.
        attributes["_call_impl"] = functools.partial(self._on_call, stand_in, real)
        attributes["_compiled_call_impl"] = None
        children = {} if real is None else real._modules
        attributes["_modules"] = type(source._modules)(
            (name, None if child is None else self._build(child, children.get(name)))
            for name, child in source._modules.items()
        )
        if real is not None and real is not source:
            _follow_attention_choice(stand_in, real)
        return stand_in

    def redirect(self, value: Any, depth: int = 0) -> Any:
        """A function that is bound to, or closes over, the stand-ins in place of the modules."""
        if isinstance(value, Module):
            return self._made.get(id(value), value)
        if depth > _CLOSURE_DEPTH:
            return value
        follow = functools.partial(self.redirect, depth=depth + 1)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, follow(value.__self__))
        if type(value) is functools.partial:
            keywords = {name: follow(item) for name, item in value.keywords.items()}
            return functools.partial(follow(value.func), *map(follow, value.args), **keywords)
        if isinstance(value, types.FunctionType) and (value.__closure__ or value.__defaults__):
            cells = tuple(_redirected_cell(cell, follow) for cell in value.__closure__ or ())
            defaults = tuple(map(follow, value.__defaults__ or ())) or None
            function = types.FunctionType(value.__code__, value.__globals__, None, defaults, cells)
            function.__kwdefaults__ = value.__kwdefaults__
            vars(function).update(vars(value))
            return function
        return value

    def release(self) -> None:
        """Break the reference cycles now, since they hold a rerun's tensors."""
        for stand_in in self._made.values():
            vars(stand_in).clear()
        self._made.clear()
        self.pairs.clear()


class ConvertedOnRead(dict[str, Any]):
    """A table of parameters. Most stand-ins never have theirs read, so none is converted early."""

    def __init__(self, table: dict[str, Any], convert: Convert) -> None:
        super().__init__(table)
        self._convert = convert
        self._converted: dict[int, tuple[Any, Any]] = {}

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        if tensor is not None and id(tensor) not in self._converted:
            self._converted[id(tensor)] = tensor, self._convert(tensor)
        return None if tensor is None else self._converted[id(tensor)][1]


def cast_weights(stand_in: Module, real: Module) -> None:
    """Give a reference model's weights the dtypes of those that really ran."""
    for table in ("_parameters", "_buffers"):
        own, theirs = getattr(stand_in, table), getattr(real, table)
        for name, tensor in own.items():
            like = theirs.get(name)
            if tensor is not None and like is not None and like.is_floating_point():
                own[name] = tensor.detach().to(like.device, like.dtype)


def _redirected_cell(cell: types.CellType, follow: Callable[[Any], Any]) -> types.CellType:
    try:
        content = cell.cell_contents
    except ValueError as error:  # not assigned yet
        pass_on_interrupt(error)
        return cell
    redirected = follow(content)
    return cell if redirected is content else types.CellType(redirected)


def _follow_attention_choice(stand_in: Module, real: Module) -> None:
    """Give a stand-in the real module's attention kernel, for which the masks were built."""
    key = "_attn_implementation_internal"
    config, chosen = vars(stand_in).get("config"), getattr(vars(real).get("config"), key, None)
    if chosen is not None and getattr(config, key, chosen) != chosen:
        vars(stand_in)["config"] = config = copy.copy(config)
        vars(config)[key] = chosen
