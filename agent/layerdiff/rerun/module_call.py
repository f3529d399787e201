"""One call of a module: what went in, what its children did, and what came out."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from layerdiff.rerun.call import Products, Way, name_outputs, narrowed
from layerdiff.rerun.chance import random_state
from layerdiff.rerun.copies import StateBudget, copy_strided, memory, same_bits
from layerdiff.rerun.module_rerun import (
    CopiedCall,
    Exchange,
    ModuleRerun,
    child_input_names,
    overwritten_name,
)
from layerdiff.rerun.precision import Precision
from layerdiff.rerun.stand_in import state_of
from layerdiff.rerun.structure import Copier, tensors_in

# A module's own code rounds several times, where an operator rounds once.
_TOLERANCE_STEPS = 2


class ModuleCall(CopiedCall):
    def __init__(
        self, target: Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any], whole: bool
    ) -> None:
        """Copy the inputs before the call. Without `whole`, only what a parent's rerun needs."""
        self.target, self.module, self.cls = target, path, type(target).__name__
        self.budget = StateBudget()
        self._live = tensors_in((args, kwargs))
        copier = Copier(copy_strided, self.budget.copy if whole else None)
        self.args, self.kwargs = copier((args, kwargs))
        self.state = copier(state_of(target), held=True) if whole else {}
        self.given = tensors_in((self.args, self.kwargs))
        self.random_state = random_state(self._live)
        self.children: list[Exchange] = []
        self.source = target
        self.exact: Products = {}  # what the reference made, once a check has run it

    def finish(self, output: Any) -> None:
        self._live_output = output
        self.output = Copier(copy_strided, self.budget.share)(output)
        self.overwritten = {
            index: copy_strided(now)
            for index, (now, before) in enumerate(zip(self._live, self.given, strict=True))
            if not same_bits(now, before)
        }
        self.products = name_outputs(self.output)
        # A fused kernel may return its result in an input, where the reference makes a new tensor.
        returned = {memory(tensor) for tensor in tensors_in(output)}
        for index, tensor in self.overwritten.items():
            if memory(self._live[index]) not in returned:
                self.products[overwritten_name(index)] = tensor
        calls: Counter[str] = Counter()
        for child in self.children:
            self.products |= child_input_names(child, child.inputs, calls)
        involved = [*self.inputs(), *self.products.values(), *self.target.parameters(recurse=False)]
        self.precision = Precision.of(involved, _TOLERANCE_STEPS)

    def inputs(self) -> Iterator[Tensor]:
        yield from self.given
        for child in self.children:
            yield from tensors_in(child.output)
            yield from child.overwritten.values()

    def rerun(self, way: Way) -> Products:
        return self.run(way, self.children)[1]

    def whole_result(self, way: Way) -> Products:
        return self.run(way, [])[1]

    def run(self, way: Way, replayed: list[Exchange]) -> tuple[Any, Products]:
        return ModuleRerun(self, way, replayed).forward()

    def substitute(self, precise: Products) -> Any:
        """The real output with `precise` in place of its tensors. Gradients flow as before."""

        names = {id(self._live[index]): overwritten_name(index) for index in self.overwritten}
        in_place = set(names)
        names |= {id(tensor): name for name, tensor in name_outputs(self._live_output).items()}

        def filled(tensor: Tensor) -> Tensor:
            name = names[id(tensor)]
            if name not in self.products or name not in precise:
                return tensor
            better = narrowed(precise[name], tensor)
            if better.shape != tensor.shape or same_bits(better, tensor):
                return tensor
            result = tensor if id(tensor) in in_place else tensor.clone()
            result.data.copy_(better)
            return result

        for index in self.overwritten:
            filled(self._live[index])
        output = Copier(filled, None)(self._live_output)
        self.finish(output)
        return output

    def exchange(self) -> Exchange:
        state = random_state(self._live)
        return Exchange(self.target, self.module, self.given, self.overwritten, self.output, state)


class GradientCall(ModuleCall):
    """The same call, with the gradients of its inputs as its products."""

    is_gradient = True

    def __init__(self, call: ModuleCall) -> None:
        vars(self).update(vars(call))
        self.products = self.rerun(Way())

    def rerun(self, way: Way) -> Products:
        return ModuleRerun(self, way, self.children).backward()
