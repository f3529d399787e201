"""Random state, so that a rerun draws what the call drew and leaves no trace."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

RandomState = list[tuple[torch.Generator, Tensor]]

_DROPOUT = ("dropout", "bernoulli", "rrelu", "attention")


def private_generator() -> torch.Generator:
    """A generator whose seed is far from the small ones that users draw their data with."""
    return torch.Generator().manual_seed(0x5EED_0000)


def random_state(tensors: Iterable[Tensor]) -> RandomState:
    """The random state of the CPU, and of each device that one of these tensors is on."""
    generators = [torch.default_generator]
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        defaults = getattr(getattr(torch, device.type, None), "default_generators", ())
        if (device.index or 0) < len(defaults):
            generators.append(defaults[device.index or 0])
    return [(generator, generator.get_state()) for generator in generators]


def is_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    # Attention kernels carry the tag whether or not they drop anything.
    for index, argument in enumerate(op._schema.arguments):
        if argument.name == "dropout_p":
            return bool(args[index] if index < len(args) else kwargs.get("dropout_p"))
    return True


def is_dropout(op: Any) -> bool:
    return any(word in op.name() for word in _DROPOUT)


class Rewinder:
    """Touches a generator only once a rerun draws, since other threads may be using it."""

    def __init__(self, start: RandomState) -> None:
        self.pending = start  # what the next draw should start from
        self._to_restore: dict[torch.Generator, Tensor] = {}

    def before_draw(self, given: torch.Generator | None) -> None:
        if given is not None:
            self._to_restore.setdefault(given, given.get_state())
        for generator, state in self.pending:
            self._to_restore.setdefault(generator, generator.get_state())
            generator.set_state(state)
        self.pending = []

    def restore(self) -> None:
        # Restore the earliest state last. Two handles may refer to one generator.
        for generator, state in reversed(self._to_restore.items()):
            generator.set_state(state)
