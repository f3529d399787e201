"""Divides a model's parameters into the groups that are in memory together."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Embedding, Linear, Module, ModuleList

from layerdiff.tools.replay.weights import Weights

_SMALL_BYTES = 256 << 10  # a parameter this small is not worth a stage of its own
_BLOCK_BYTES = 16 << 20


@dataclass(eq=False)
class Stage:
    """Parameters that are loaded when `module` is called."""

    path: str
    module: Module
    outer: "Stage | None" = None  # stays loaded meanwhile
    expert: int | None = None  # its number, if only some passes call it
    parameters: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_in_layer(self) -> bool:
        return _is_in_layer(self.path)

    @property
    def bytes_held(self) -> int:
        own = sum(parameter.nbytes for parameter in self.parameters.values())
        return own + (self.outer.bytes_held if self.outer else 0)


class Stages:
    """A stage is a layer. Where a layer would take half of the memory, it is one matrix."""

    def __init__(self, model: Module, weights: Weights, limit: int) -> None:
        self._weights, self._limit = weights, limit
        self.is_fine = False
        self._divide(model)
        if self.peak_bytes(in_layers=True) > limit // 2:
            self.is_fine = True
            self._divide(model)

    def peak_bytes(self, in_layers: bool) -> int:
        """The most that weights take at once, in the layers or outside them, with the copies that
        are made while one is read."""
        held = [
            stage.bytes_held + max(map(self._scratch, stage.parameters.items()), default=0)
            for stage in self.stages
            if stage.is_in_layer == in_layers or stage is self.resident
        ]
        # An expert has about three matrices. Its layer stays loaded while it runs.
        parts = [
            (4 if empty.ndim == 3 else 2) * rows * empty[0].nbytes
            + self._scratch((name, empty[:rows]))
            for name, (empty, rows) in self.in_parts.items()
            if _is_in_layer(name) == in_layers
        ]
        return max(held, default=0) + max(parts, default=0)

    def _scratch(self, item: tuple[str, Tensor]) -> int:
        """Dequantizing holds codes, scales and float32 values side by side."""
        name, empty = item
        return empty.numel() * (12 if self._weights.is_quantized(name) else 4)

    def _divide(self, model: Module) -> None:
        self.resident = Stage("", model)
        self.stages = [self.resident]
        # A stack of experts, or a table too large to load, with the rows to read at once.
        self.in_parts: dict[str, tuple[Tensor, int]] = {}
        self._visit("", model, self.resident)

    def _visit(self, path: str, module: Module, stage: Stage) -> None:
        own = {
            f"{path}.{name}".lstrip("."): parameter
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        for name in list(own):
            if rows := self._rows_at_once(name, own[name], module, stage):
                self.in_parts[name] = own.pop(name), rows
        may_split = stage is self.resident or (self.is_fine and stage.expert is None)
        is_large = sum(parameter.nbytes for parameter in own.values()) > _SMALL_BYTES
        if may_split and is_large and not module._modules and stage.module is not module:
            stage = self._begin(path, module, stage)
        stage.parameters |= own
        is_list = isinstance(module, ModuleList)
        for number, (name, child) in enumerate(module._modules.items()):
            inner, child_path = stage, f"{path}.{name}".lstrip(".")
            if child is None:
                continue
            if is_list and stage is self.resident and not isinstance(child, ModuleList):
                inner = self._begin(child_path, child, stage)
            elif is_list and path.endswith("experts"):
                inner = self._begin(child_path, child, stage, expert=number)
            self._visit(child_path, child, inner)

    def _begin(self, path: str, module: Module, outer: Stage, expert: int | None = None) -> Stage:
        self.stages.append(Stage(path, module, outer, expert))
        return self.stages[-1]

    def _rows_at_once(self, name: str, empty: Tensor, module: Module, stage: Stage) -> int:
        """0 for a parameter that is loaded whole."""
        # transformers gives this method to the modules that index their stacks expert by expert.
        if empty.ndim == 3 and hasattr(module, "_apply_gate"):
            return int(self._weights.has_rows(name))
        is_table = isinstance(module, (Embedding, Linear)) and empty.ndim == 2
        share = 6 if stage is self.resident else 4
        if is_table and empty.nbytes > self._limit // share and self._weights.has_rows(name):
            return max(min(_BLOCK_BYTES, self._limit // 32) // empty[0].nbytes, 1)
        return 0


def _is_in_layer(path: str) -> bool:
    return any(map(str.isdecimal, path.split(".")))


def largest_layer(model: Module) -> tuple[str, int]:
    """Its path, and how many parameters it has beside its experts."""
    lists = ((path, each) for path, each in model.named_modules() if isinstance(each, ModuleList))
    sizes = {
        f"{path}.{number}": sum(
            parameter.numel()
            for name, parameter in layer.named_parameters()
            if "experts" not in name.split(".")
        )
        for path, layers in lists
        for number, layer in enumerate(layers)
    }
    return max(sizes.items(), key=lambda item: item[1], default=("", 0))
