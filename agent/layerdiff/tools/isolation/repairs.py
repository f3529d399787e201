"""Tests a suspected cause by undoing it: the candidate runs with the baseline's value."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import Module, Parameter

from layerdiff.capture.trace.boundaries import Boundary, BoundaryTape, Seen
from layerdiff.tools.isolation.causes.weights import describe_change
from layerdiff.tools.isolation.grafting import Grafter
from layerdiff.tools.isolation.keeping import Watcher
from layerdiff.tools.isolation.task import WEIGHTS, Repair, Task

_FILE = "weights.safetensors"
_MOST_BYTES = 2 << 30


class WeightKeeper(Watcher):
    """Saves the baseline's weights that the repairs need."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._kept: dict[str, Tensor] = {}

    def begin_pass(self, tape: BoundaryTape) -> None:
        super().begin_pass(tape)
        count, root = len(self._kept), tape.model.root
        held = dict(root.named_parameters(remove_duplicate=False))
        held |= dict(root.named_buffers(remove_duplicate=False))
        for source in (str(repair.value) for repair in self.task.repairs):
            name, _, path = source.rpartition("|")
            weight = held.get(path) if name == tape.model.name else None
            if source not in self._kept and weight is not None and _is_plain(weight):  # noqa: SIM102
                if sum(each.nbytes for each in (weight, *self._kept.values())) <= _MOST_BYTES:
                    self._kept[source] = weight.detach().cpu().contiguous().clone()
        if len(self._kept) > count:
            save_file(self._kept, self.task.own_folder / _FILE)

    def keep(self, key: str, seen: Seen) -> None:
        pass


class Repairer(Grafter):
    """Grafts and measures as usual, with the repairs in place for the length of each pass."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        path = task.folder / WEIGHTS / _FILE
        self._weights = load_file(path) if path.exists() else {}
        self._restore: list[Callable[[], object]] = []

    def begin_pass(self, tape: BoundaryTape) -> None:
        self.close()
        super().begin_pass(tape)
        for repair in (each for each in self.task.repairs if each.root == tape.model.name):
            with suppress(AttributeError):  # the module has no such part
                module = tape.model.root.get_submodule(repair.module)
                if repair.kind == "weights":
                    self._replace_weight(module, repair)
                else:
                    holder = module.config if repair.kind == "config" else module
                    self._set(holder, repair.name, repair.value)

    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        shown = super().at(boundary)
        if not boundary.tape.stack:
            self.close()
        return shown

    def close(self) -> None:
        super().close()
        while self._restore:
            self._restore.pop()()

    def _set(self, holder: object, name: str, value: object) -> None:
        before = getattr(holder, name)
        setattr(holder, name, value)
        self._restore.append(partial(setattr, holder, name, before))

    def _replace_weight(self, module: Module, repair: Repair) -> None:
        ours, theirs = getattr(module, repair.name), self._weights.get(str(repair.value))
        like = next((w for w in (ours, *module.parameters()) if w is not None), None)
        if theirs is None or like is None or not _is_plain(like):
            return
        if ours is not None and ours.shape != theirs.shape:
            return
        if change := describe_change(
            repair.name, None if ours is None else ours.detach().cpu(), theirs
        ):
            self.answer.changes.setdefault(repair.module, {})[repair.name] = change
            # A weight that differs only by its narrower dtype needs the baseline's dtype too.
            value = theirs.to(
                like.device, theirs.dtype if change[0] == "narrower_weights" else like.dtype
            )
            is_parameter = repair.name in module._parameters
            with torch.inference_mode(False):
                self._set(module, repair.name, Parameter(value, False) if is_parameter else value)


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, Parameter) and not weight.is_meta
