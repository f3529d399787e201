"""One call of a torch operator."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from layerdiff.rerun.call import Call, Products, Way, name_outputs, narrowed
from layerdiff.rerun.copies import copy_strided, require_plain
from layerdiff.rerun.errors import Unchecked
from layerdiff.rerun.precision import TF32_EPS, Precision
from layerdiff.rerun.sampling import Cut, sample
from layerdiff.rerun.sandbox import Sandbox
from layerdiff.rerun.schemas import by_name, facts, has_kernel, written_tensors
from layerdiff.rerun.structure import map_arguments, tensors_in
from layerdiff_core.interrupts import pass_on_interrupt

_TOLERANCE_STEPS = 1
# These operators' results depend on the dtype by definition.
_NEVER_WIDENED = frozenset({"nan_to_num", "nextafter", "frexp"})
# Equal values may come in any order, so indices are judged by the values that they point to.
_SELECTING = frozenset({"topk", "sort", "max", "min", "kthvalue", "median"})
# Only these operators' first result counts. The rest is scratch that varies by device.
_WITH_SCRATCH = ("_scaled_dot_product", "_norm", "_with_indices", "_loss_forward")
_ATTENTION = "_scaled_dot_product"


class OperatorCall(Call):
    def __init__(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], most: int | None, seed: int
    ) -> None:
        """Copy the arguments before the call, or a sample if one has over `most` elements."""
        self.operator, self.op, self._facts = op, str(op), facts(op)
        self.is_gradient = "backward" in self._facts.name
        for tensor in tensors_in((args, kwargs)):
            require_plain(tensor)
        self._live_written = written_tensors(op, args, kwargs)
        given = by_name(op, args, kwargs)
        self._cuts: list[Cut] = []
        if most is not None:
            given, self._cuts = sample(op, given, most, seed)
        given = map_arguments(given, copy_strided)
        self.args = tuple(given[name] for name in self._facts.parameters[: len(args)])
        self.kwargs = {name: given[name] for name in kwargs}

    def finish(self, result: Any) -> None:
        self._live = self._results(result, self._live_written)
        products = dict(self._live)
        for cut in self._cuts:
            products = {name: cut.of(tensor) for name, tensor in products.items()}
        self.products = self._comparable(map_arguments(products, Tensor.detach))
        if not any(tensor.numel() for tensor in self.products.values()):
            raise Unchecked("it returns no values")
        self.precision = Precision.of([*self.inputs(), *products.values()], _TOLERANCE_STEPS)
        if "convolution" in self._facts.name and any(t.is_cuda for t in products.values()):
            self.precision = replace(self.precision, mode_eps=TF32_EPS)  # cuDNN's default

    def inputs(self) -> Iterator[Tensor]:
        for name, value in by_name(self.operator, self.args, self.kwargs).items():
            if isinstance(value, float) and abs(value) == float("inf"):
                yield torch.tensor(value, device="cpu")
            elif name not in self._facts.outs:
                yield from tensors_in(value)

    def rerun(self, way: Way) -> Products:
        return self._comparable(self.whole_result(way))

    def whole_result(self, way: Way) -> Products:
        if self._facts.name.removesuffix("_") in _NEVER_WIDENED:
            way = replace(way, wide=False)
        sandbox = Sandbox(self, replace(way, choices=None), [])
        prepare = sandbox.owning(sandbox.preparer.input)
        args, kwargs = map_arguments((self.args, self.kwargs), prepare)
        try:
            with sandbox.running():
                if way.on_cpu and self._is_device_attention():
                    result = _plain_attention(**by_name(self.operator, args, kwargs))
                else:
                    result = self.operator(*args, **kwargs)
        except NotImplementedError as error:
            pass_on_interrupt(error)
            if way.wide or way.on_cpu:
                raise Unchecked("it has no kernel for the CPU or for higher precision") from None
            raise
        return self._results(result, written_tensors(self.operator, args, kwargs))

    def substitute(self, precise: Products) -> None:
        for name, tensor in self._live.items():
            tensor.copy_(narrowed(precise[name], tensor))

    def first_written(self) -> int:
        """Among the arguments' tensors, the place of the first that the operator writes to."""
        written = written_tensors(self.operator, self.args, self.kwargs)[:1]
        given = tensors_in((self.args, self.kwargs))
        return next((i for i, t in enumerate(given) if any(t is each for each in written)), 0)

    def _results(self, result: Any, written: list[Tensor]) -> Products:
        if isinstance(result, bool | int | float):
            dtype = torch.float64 if isinstance(result, float) else None
            result = torch.tensor(result, dtype=dtype, device="cpu")
        name = self._facts.name
        scratch = self._facts.is_aten and any(part in name for part in _WITH_SCRATCH)
        if scratch and isinstance(result, tuple) and "backward" not in name:
            result = result[0]
        products = name_outputs(result)
        extra = [t for t in written if not any(t is each for each in products.values())]
        return products | {f"written argument {index}": t for index, t in enumerate(extra)}

    def _comparable(self, products: Products) -> Products:
        if not (self._facts.is_aten and self._facts.name in _SELECTING and "output[1]" in products):
            return products
        given = by_name(self.operator, self.args, self.kwargs)
        source, dim = given["self"], given.get("dim", -1)
        values, indices = products["output"], products["output[1]"].to(source.device)
        if not source.ndim or values.shape != indices.shape:
            return products
        if indices.ndim < source.ndim:
            values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
        picked = source.gather(dim, indices.clamp(0, source.shape[dim] - 1))
        if not given.get("sorted", True):
            values, picked = values.sort(dim).values, picked.sort(dim).values
        return {"output": values, "the values at the indices": picked}

    def _is_device_attention(self) -> bool:
        name = self._facts.name
        attention = name.startswith(_ATTENTION) and "backward" not in name
        return attention and not has_kernel(self.operator, "CPU")


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=options.get("attn_bias", options.get("attn_mask")),
        is_causal=options.get("is_causal", False),
        scale=options.get("scale"),
        enable_gqa=query.shape[-3] != key.shape[-3],
    )
