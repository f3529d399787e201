"""Runs a module's own code again. Children return their earlier results, and add no error."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from layerdiff.rerun.call import Call, Products, Way, name_outputs
from layerdiff.rerun.chance import RandomState, private_generator
from layerdiff.rerun.copies import StateBudget
from layerdiff.rerun.errors import Unchecked
from layerdiff.rerun.precision import WIDENED
from layerdiff.rerun.sandbox import Sandbox
from layerdiff.rerun.stand_in import (
    ConvertedOnRead,
    StandIns,
    State,
    cast_weights,
    refusal,
    state_of,
)
from layerdiff.rerun.structure import Copier, tensors_in

# Widen a larger weight only in the operator that uses it, which may read a part of it.
_WIDENED_EARLY = 1 << 22


@dataclass
class Exchange:
    """A child's call, as its parent saw it."""

    module: Module
    path: str
    inputs: list[Tensor]
    overwritten: dict[int, Tensor]  # inputs that the child changed in place, as it left them
    output: Any
    random_state: RandomState


class CopiedCall(Call):
    """What a rerun needs of a module's call. `ModuleCall` fills it in."""

    target: Module
    state: State
    budget: StateBudget
    random_state: RandomState
    overwritten: dict[int, Tensor]  # inputs that it changed in place, as it left them
    # A check sets these before it reruns anything:
    source: Module  # the module whose code and weights a reference run uses
    function: Callable[..., Any] | None = None  # in place of that code
    hooks: tuple[list[Any], list[Any]] = [], []  # to run before and after


def overwritten_name(index: int) -> str:
    return f"overwritten input {index}"


def child_input_names(child: Exchange, inputs: list[Tensor], calls: Counter[str]) -> Products:
    """Name a child's inputs as products. An attention kernel's result is seen only in this way."""
    calls[child.path] += 1
    again = f" (call {calls[child.path]})" if calls[child.path] > 1 else ""
    return {f"input {index} of {child.path}{again}": tensor for index, tensor in enumerate(inputs)}


class ModuleRerun:
    def __init__(self, call: CopiedCall, way: Way, replayed: list[Exchange]) -> None:
        self._call, self._way = call, way
        self._sandbox = Sandbox(call, way, call.random_state)
        self._preparer = self._sandbox.preparer
        self._own_input = self._sandbox.owning(self._input)
        self._own_state = self._sandbox.owning(self._state)
        self._answers: dict[int, deque[Exchange]] = defaultdict(deque)
        for child in replayed:
            self._answers[id(child.module)].append(child)
        self._calls: Counter[str] = Counter()
        self._products: Products = {}
        self._leaves: list[Tensor] | None = None  # the inputs to differentiate by

    def forward(self) -> tuple[Any, Products]:
        with self._sandbox.running():
            return self._forward()

    def backward(self) -> Products:
        """The gradient of each input, for a seeded gradient of each product."""
        self._leaves = []
        with torch.inference_mode(False), self._sandbox.running(), torch.enable_grad():
            results = [tensor for tensor in self._forward()[1].values() if tensor.requires_grad]
            if not results or not self._leaves:
                raise Unchecked("it has no gradient")
            seeds = [self._sandbox.owning(_seeded_gradient)(tensor) for tensor in results]
            gradients = torch.autograd.grad(results, self._leaves, seeds, allow_unused=True)
        return {f"gradient {index}": g for index, g in enumerate(gradients) if g is not None}

    def _forward(self) -> tuple[Any, Products]:
        call = self._call
        copier = Copier(self._own_input, self._own_state)
        args, kwargs = copier((call.args, call.kwargs))
        given = tensors_in((args, kwargs))
        source = call.source if self._way.reference else call.target
        state = call.state if source is call.target else state_of(source)
        stand_ins = StandIns(source, call.target, copier(state, held=True), self._call_child)
        try:
            if source is not call.target:
                self._place_reference(stand_ins)
            if self._way.wide:
                for stand_in, _ in stand_ins.pairs:
                    if stand_in._parameters:
                        stand_in._parameters = ConvertedOnRead(stand_in._parameters, self._weight)
            output = self._call_root(stand_ins, args, kwargs)
        finally:
            stand_ins.release()
            del self._own_input, self._own_state  # they refer back to this object
        overwritten = {overwritten_name(index): given[index] for index in call.overwritten}
        return output, name_outputs(output) | overwritten | self._products

    def _call_root(self, stand_ins: StandIns, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        root, (before, after) = stand_ins.root, self._call.hooks
        for hook, with_kwargs in before:
            changed = stand_ins.redirect(hook)(root, args, *[kwargs][:with_kwargs])
            if changed is not None and with_kwargs:
                args, kwargs = changed
            elif changed is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        if self._way.reference and self._call.function:
            output = self._call.function(root, *args, **kwargs)
        else:
            output = self._implementation(root)(*args, **kwargs)
        for hook, with_kwargs in after:
            changed = stand_ins.redirect(hook)(root, args, *[kwargs][:with_kwargs], output)
            output = output if changed is None else changed
        return output

    def _call_child(
        self, stand_in: Module, real: Module | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        given, answers = tensors_in((args, kwargs)), self._answers[id(real)]
        answer = answers.popleft() if answers else None
        if answer is None or [t.shape for t in given] != [t.shape for t in answer.inputs]:
            if reason := refusal(stand_in if real is None else real):
                raise Unchecked(reason)
            copier = Copier(self._own_state, self._sandbox.owning(StateBudget().copy))
            vars(stand_in).update(copier(state_of(stand_in)[id(stand_in)], held=True))
            return self._implementation(stand_in)(*args, **kwargs)
        for name, tensor in child_input_names(answer, given, self._calls).items():
            if not self._sandbox.is_unwritten(tensor):  # a buffer for the child's result
                self._products[name] = tensor.clone()
        for index, left in answer.overwritten.items():
            given[index].copy_(self._own_input(left))
        self._sandbox.rewinder.pending = answer.random_state
        return Copier(self._own_input, lambda tensor: tensor)(answer.output)

    def _implementation(self, stand_in: Module) -> Callable[..., Any]:
        if not self._way.reference:
            return stand_in.forward
        if self._call.source is self._call.target:
            vars(stand_in).pop("forward", None)
            native: Callable[..., Any] | None = getattr(stand_in, "forward_native", None)
            return native or stand_in.forward
        return stand_in.forward

    def _place_reference(self, stand_ins: StandIns) -> None:
        if self._way.wide:
            self._sandbox.device = next((t.device for t in self._call.products.values()), None)
            return
        answered = {id(m) for queue in self._answers.values() for m in queue[0].module.modules()}
        for stand_in, real in stand_ins.pairs:
            if real is not None and id(real) not in answered:
                cast_weights(stand_in, real)

    def _input(self, tensor: Tensor) -> Tensor:
        copy = self._preparer.input(tensor)
        if self._leaves is None or copy.dtype not in WIDENED:
            return copy
        self._leaves.append(copy.requires_grad_())
        return copy.clone()  # a leaf may not be changed in place

    def _weight(self, tensor: Tensor) -> Tensor:
        """Widen a weight early. Operators such as conv2d check dtypes before the sandbox runs."""
        if tensor.dtype not in WIDENED or tensor.numel() > _WIDENED_EARLY:
            return tensor.detach()
        return tensor.detach().to(torch.promote_types(tensor.dtype, self._call.precision.wide))

    def _state(self, tensor: Tensor) -> Tensor:
        shared = id(tensor) in self._call.budget.shared or isinstance(tensor, torch.nn.Parameter)
        return tensor if shared else self._preparer.state(tensor)


def _seeded_gradient(like: Tensor) -> Tensor:
    drawn = torch.randn(like.shape, generator=private_generator(), device="cpu")
    # Round to sixteenths, which every precision holds exactly.
    return drawn.mul_(16).round_().div_(16).to(like.device, like.dtype)
