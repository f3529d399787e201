"""Gives a skeleton each of its weights just before they are used, and takes them away after."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional

from layerdiff.kernels import fingerprint
from layerdiff.tools.replay.lockstep import wait_for_part, wait_for_stage
from layerdiff.tools.replay.stages import Stage, Stages
from layerdiff.tools.replay.weights import Weights
from layerdiff_core.events import BY_PARTS, Fingerprint


class Streamer:
    """A loaded weight is a plain attribute that hides the registered, empty parameter."""

    def __init__(self, model: Module, weights: Weights, stages: Stages, device: torch.device):
        self._model, self._weights, self._device = model, weights, device
        self._fingerprints: dict[str, Fingerprint] = {}
        self._parts: list[Parts] = []
        self._users: Counter[Stage] = Counter()  # the loaded stages, and the passes inside each
        self.before_load: Callable[[], None] = lambda: None
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            value = weights.read(name) if name in weights else buffer
            setattr(*self._place(name), value.to(device))
        self._load(stages.resident)
        for stage in stages.stages[1:]:
            stage.module.register_forward_pre_hook(partial(self._enter, stage))
            stage.module.register_forward_hook(partial(self._leave, stage), always_call=True)
        for name, (empty, rows) in stages.in_parts.items():
            module, attribute = self._place(name)
            parts = Parts(name, empty.shape, rows, weights, device, self._make_room)
            vars(module)[attribute] = parts
            self._parts.append(parts)
            if empty.ndim == 3:
                _hide_activations(module)

    def round_inputs(self, rounded: Callable[[Tensor], Tensor]) -> None:
        """Round the input of each quantized matrix, as an engine's kernels would."""
        names = (name for name, _ in self._model.named_parameters())
        for module in {self._place(n)[0] for n in names if self._weights.is_quantized(n)}:
            if isinstance(module, Linear) or hasattr(module, "_apply_gate"):
                module.register_forward_pre_hook(lambda _, args: (rounded(args[0]), *args[1:]))

    def finish(self) -> dict[str, Fingerprint]:
        """Unload everything, and return the fingerprints of the weights that were used."""
        self._make_room()
        used = (parts for parts in self._parts if parts.was_read)
        return self._fingerprints | {parts.name: parts.fingerprint() for parts in used}

    def _enter(self, stage: Stage, *_: object) -> None:
        if stage.expert is None:
            wait_for_stage()
        else:
            wait_for_part(stage.expert)
        if stage not in self._users:
            self._make_room()
            self._load(stage)
        self._users[stage] += 1

    def _leave(self, stage: Stage, *_: object) -> None:
        if self._users[stage]:
            self._users[stage] -= 1

    def _load(self, stage: Stage) -> None:
        for name in stage.parameters:
            module, attribute = self._place(name)
            value = self._weights.read(name).to(self._device)
            vars(module)[attribute] = Parameter(value, requires_grad=False)
            if name not in self._fingerprints:
                self._fingerprints[name] = fingerprint(value)

    def _make_room(self, beside: str = "") -> None:
        """Unload what no pass is inside, except for the other stacks of the module `beside`."""
        for stage in [stage for stage, users in self._users.items() if not users]:
            del self._users[stage]
            for module, attribute in map(self._place, stage.parameters):
                vars(module).pop(attribute, None)
        for parts in self._parts:
            if parts.held and parts.name.rpartition(".")[0] != beside:
                parts.held = None
        self.before_load()

    def _place(self, name: str) -> tuple[Module, str]:
        path, _, attribute = name.rpartition(".")
        return self._model.get_submodule(path), attribute


class Parts:
    """Stands in for a parameter of which one expert, or one block of rows, is loaded at a time."""

    def __init__(
        self,
        name: str,
        shape: torch.Size,
        rows: int,
        weights: Weights,
        device: torch.device,
        make_room: Callable[[str], None],
    ) -> None:
        self.name, self.shape, self.dtype, self.device = name, shape, weights.dtype(name), device
        self.held: tuple[int, Tensor] | None = None
        self._rows, self._weights, self._make_room = rows, weights, make_room
        self._count = -(-shape[0] // rows)
        self._fingerprints: dict[int, Fingerprint] = {}

    @property
    def was_read(self) -> bool:
        return bool(self._fingerprints)

    def __getitem__(self, expert: int | Tensor) -> Tensor:
        wait_for_part(int(expert))
        return self._part(int(expert))[0]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding:
            return args[1]._embed(args[0])
        if func is functional.linear:
            return args[1]._multiply(args[0], *args[2:], **(kwargs or {}))
        return NotImplemented

    def fingerprint(self) -> Fingerprint:
        """This reads the parts that no token needed. It has no hash, as theirs do not add up."""
        for number in set(range(self._count)) - self._fingerprints.keys():
            self._part(number)
        self.held, size = None, self._rows * math.prod(self.shape[1:])
        parts = self._fingerprints
        return Fingerprint(
            dtype=parts[0].dtype,
            shape=list(self.shape),
            hash=BY_PARTS,
            norm=math.hypot(*(part.norm for part in parts.values())),
            buckets=np.sum([np.roll(p.buckets, n * size) for n, p in parts.items()], 0).tolist(),
            nonfinite=sum(part.nonfinite for part in parts.values()),
        )

    def _embed(self, ids: Tensor) -> Tensor:
        output = ids.new_empty((*ids.shape, self.shape[1]), dtype=self.dtype)
        blocks = ids // self._rows
        for number in blocks.unique().tolist():
            wait_for_part(number)
            output[blocks == number] = self._part(number)[ids[blocks == number] % self._rows]
        return output

    def _multiply(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        """Each pass reads the matrix for itself, since the outputs of all would not fit."""
        output = rows.new_empty((*rows.shape[:-1], self.shape[0]))
        for number in range(self._count):
            columns = slice(number * self._rows, (number + 1) * self._rows)
            own = None if bias is None else bias[columns]
            output[..., columns] = functional.linear(rows, self._part(number), own)
        return output

    def _part(self, number: int) -> Tensor:
        if self.held is None or self.held[0] != number:
            self.held = None
            self._make_room(self.name.rpartition(".")[0])
            rows = slice(number * self._rows, (number + 1) * self._rows)
            self.held = number, self._weights.read(self.name, rows).to(self.device)
            if number not in self._fingerprints:
                self._fingerprints[number] = fingerprint(self.held[1])
        return self.held[1]


def _hide_activations(experts: Module) -> None:
    """The activation runs once for each expert, on rows that match no engine's. Unregistered
    modules are not recorded."""
    for name, child in list(experts.named_children()):
        if next(child.parameters(), None) is None:
            vars(experts)[name] = experts._modules.pop(name)
