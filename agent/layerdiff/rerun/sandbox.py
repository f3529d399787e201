"""Where reruns happen: in another precision or place, and unable to change the host's state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from layerdiff.rerun import chance, trusted
from layerdiff.rerun.call import Call, Preparer, Way
from layerdiff.rerun.copies import memory, require_plain
from layerdiff.rerun.errors import Unchecked
from layerdiff.rerun.precision import WIDENED
from layerdiff.rerun.schemas import KernelMode, by_name, facts, written_tensors
from layerdiff.rerun.structure import Convert, map_arguments, tensors_in
from layerdiff_core.interrupts import ignoring, pass_on_interrupt

# These only pick values, so widening their result is the same as widening a whole table.
_PICKING = frozenset({"embedding", "index_select", "index", "gather"})
_COLLECTIVE = ("c10d", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "symm_mem")


class Sandbox(KernelMode):
    """A dispatch mode that widens each operator's arguments, weights and casts included."""

    def __init__(self, call: Call, way: Way, start: chance.RandomState) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call, self._way = call, way
        self._wide = call.precision.wide if way.wide else None
        self.preparer = Preparer(way, call.precision)
        self.rewinder = chance.Rewinder(start)
        self.device: torch.device | None = torch.device("cpu") if way.on_cpu else None
        self._owned: set[int] = set()
        self._unwritten: set[int] = set()
        self._avoided: list[Any] = []  # operators whose substitutes are running
        self._refusal: Unchecked | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.rewinder.restore)
            stack.enter_context(torch.no_grad())
            if self._wide:
                stack.enter_context(torch._C._DisableAutocast())
            stack.enter_context(self)
            yield
        if self._refusal:  # the model's code caught it
            raise self._refusal

    def owning(self, convert: Convert) -> Convert:
        """`convert`, unseen by the sandbox, with results that the rerun may write to."""

        def convert_and_own(tensor: Tensor) -> Tensor:
            with torch._C._DisableTorchDispatch():
                copy = convert(tensor)
            if memory(copy) != memory(tensor):
                self._owned.add(memory(copy))
                self._unwritten.discard(memory(copy))
            return copy

        return convert_and_own

    def is_unwritten(self, tensor: Tensor) -> bool:
        return memory(tensor) in self._unwritten

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._run(op, args, kwargs)
        except Unchecked as refusal:
            if not self._avoided:
                self._refusal = refusal
            raise

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = facts(op)
        given = tensors_in((args, kwargs))
        for tensor in given:
            require_plain(tensor)
        written = written_tensors(op, args, kwargs)
        self._guard(op, written)
        if known.is_view:
            if self._wide and op is torch.ops.aten.view.dtype and args[0].dtype in WIDENED:
                raise Unchecked("it reads the bits of floats, which has no wider form")
            if known.name == "lift_fresh":  # torch.tensor([...]) made it just now
                self._owned.add(memory(args[0]))
            return op(*args, **kwargs)

        if self._wide or self.device:
            args, kwargs = self._adapt(op, args, kwargs, written)
        if chance.is_random(op, args, kwargs):
            self._call.drew_random = True
            self.rewinder.before_draw(by_name(op, args, kwargs).get("generator"))
            if self._way.redraw and not chance.is_dropout(op):
                op(*args, **kwargs)
        result = self._compute(op, args, kwargs)
        if known.name in _PICKING and not written:
            result = self._placed(result)
        adds_noise = self._way.jitter is not None and not written
        if adds_noise and _counts_in_floats(known.name, args, result):
            result = self.preparer.jittered(result, torch.float32)
        if self._way.choices is not None:
            self._way.choices.see(known.name, args, result)
        made = set(map(memory, tensors_in(result))) - set(map(memory, given))
        self._owned |= made
        self._unwritten -= made.union(map(memory, written))
        if known.leaves_unwritten:
            self._unwritten |= made
        return result

    def _guard(self, op: Any, written: list[Tensor]) -> None:
        if any(memory(tensor) not in self._owned for tensor in written):
            raise Unchecked("it writes to state that a rerun cannot have a copy of")
        if facts(op).is_aten or op.namespace in ("prim", "prims", "profiler"):
            return
        if any(word in op.name() for word in _COLLECTIVE):
            raise Unchecked("it communicates with other ranks")
        # Engines pass a layer's name, and the operator then finds and updates that layer's cache.
        names_state = any("layer_name" in name for name in facts(op).parameters)
        if names_state and not (self._way.reference and trusted.registered_reference(op)):
            raise Unchecked(f"{op} reaches state outside its arguments")

    def _adapt(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        known = facts(op)

        def place(tensor: Tensor) -> Tensor:
            if any(tensor is each for each in written):
                return tensor
            if known.name in _PICKING and not written:
                return tensor.to(self.device) if self.device else tensor
            return self._placed(tensor)

        def adapt(name: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return self._widened(value)
            if name == "device" and self.device:
                return self.device
            if name == "half_to_float" and self._wide:
                return False
            return map_arguments(value, place)

        adapted = tuple(map(adapt, known.parameters, args))
        return adapted, {name: adapt(name, value) for name, value in kwargs.items()}

    def _widened(self, dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(dtype, self._wide) if self._wide and dtype in WIDENED else dtype

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device or tensor.device, self._widened(tensor.dtype))

    def _compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._way.reference:
            reference = None if op in self._avoided else trusted.registered_reference(op)
            if reference is not None:
                return self._substitute(op, reference, args, kwargs)
            if trusted.is_overridden(op) and all(t.is_cpu for t in tensors_in((args, kwargs))):
                return self._around_override(op, args, kwargs)
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            pass_on_interrupt(error)
            if self._wide != torch.float64 or facts(op).written:
                raise
        # Many fused kernels stop at float32.
        args, kwargs = map_arguments(
            (args, kwargs), lambda t: t.float() if t.dtype == torch.float64 else t
        )
        return map_arguments(op(*args, **kwargs), self._placed)

    def _around_override(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op not in self._avoided:
            for route in trusted.other_routes(op):
                with ignoring(Unchecked, RuntimeError, TypeError):
                    return self._substitute(op, route, args, kwargs)
        raise Unchecked(f"the CPU kernel of {op} is overridden, and it has no other reference")

    def _substitute(self, op: Any, kernel: trusted.Kernel, args: Any, kwargs: Any) -> Any:
        self._avoided.append(op)
        try:
            with self:
                result = kernel(*args, **kwargs)
            return result if op._schema.returns else None
        finally:
            self._avoided.pop()


def _counts_in_floats(name: str, args: tuple[Any, ...], result: Any) -> bool:
    """Whether it makes positions as floats. They get noise too: a sine amplifies rounding."""
    from_integers = name == "_to_copy" and args[0].dtype in (torch.int32, torch.int64)
    return (from_integers or name in ("arange", "linspace")) and result.dtype in WIDENED
