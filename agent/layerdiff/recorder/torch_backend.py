"""What a `Recorder` does with torch's tensors and models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.dlpack import from_dlpack

from layerdiff.arrays.tokens import GivenTokens
from layerdiff.capture.hooks import calls, eager, passes
from layerdiff.capture.model import models
from layerdiff.capture.model.adapter import Feed, Tokens
from layerdiff.capture.model.inspection import uncompiled
from layerdiff.capture.model.module_info import POSITIONS
from layerdiff.capture.state import context as contexts
from layerdiff.capture.state.run_state import RunState, current_run, selecting
from layerdiff.recorder.array_backend import ArrayBackend
from layerdiff.recorder.install import install


class _GivenFeed(Feed):
    def __init__(self, given: GivenTokens) -> None:
        self.grid, self.is_idle, self._given = given.grid, given.is_idle, given

    def resolve(self) -> Tokens:
        return Tokens(self._given.table, sampled=self._given.sampled)


class TorchBackend(ArrayBackend):
    def start(self, run: RunState) -> None:
        if models.any_followed():
            install()

    def record(self, name: str, values: dict[str, Any], context: Mapping[str, object]) -> None:
        tensors = {slot: _as_tensor(value) for slot, value in values.items()}
        # The tape finds the main tensor of a tuple in another way than that of a dict.
        is_tuple = tuple(tensors) == POSITIONS[: len(tensors)]
        output = tuple(tensors.values()) if is_tuple else tensors
        calls.record_dump(name, output, context)

    def feed(self, tokens: GivenTokens) -> Feed:
        return _GivenFeed(tokens)

    def end_step(self, run: RunState) -> None:
        pass

    def weights(self, model: Module, name: str) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = []
        for path, tensor in (*model.named_parameters(name), *model.named_buffers(name)):
            found.append((path, tensor))
            if tensor.is_leaf and tensor.grad is not None:
                found.append((f"{path}.grad", tensor.grad))
        return found

    def dump_grad(self, name: str, tensor: Tensor, context: Mapping[str, object]) -> None:
        if not getattr(tensor, "requires_grad", False):
            return
        # Take these now, since the backward pass may run on another thread.
        run, origin = current_run(), calls.current_origin()
        tags = dict(contexts.current.get()) | dict(context)

        def record(gradient: Tensor) -> None:
            handle.remove()
            with selecting(run):
                calls.record_dump(name, gradient, tags, origin)

        handle = tensor.register_hook(record)

    def attach(self, run: RunState, model: Module, *choices: Any) -> None:
        if not isinstance(model, Module):
            raise TypeError(
                f"attach needs a torch.nn.Module, not a {type(model).__name__}. "
                "Pass the model that it holds."
            )
        model = uncompiled(model)
        models.attachments.set(model, models.Attachment(*choices)._replace(run=run))
        run.attached = True
        install()
        owner = passes.model_of(model, model)
        if owner is None:
            return
        # A part of a model becomes a root, unless this recorder follows the whole model.
        if owner.root is not model and not (models.is_followed(model) and owner.run is run):
            owner = models.Model(model, owner.adapter)
        owner.muted = False
        owner.survey()

    def detach(self, run: RunState, model: Module | None) -> None:
        if model is None:
            for each in models.attached_to(run):
                models.attachments.pop(each)
        elif (owner := models.known_owner(model := uncompiled(model))) and owner.run is run:
            models.attachments.pop(model)
            owner.muted = owner.root is model
            owner.survey()
        run.attached = bool(models.attached_to(run))
        eager.uninstall_if_idle()

    def attachment(self, model: Module) -> models.Attachment | None:
        return models.attachments.get(uncompiled(model))

    def reattach(self, model: Module, attachment: models.Attachment | None) -> None:
        if attachment is not None:
            models.attachments.set(uncompiled(model), attachment)
        self.start(current_run())


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(value, order="C").view(np.int16)).view(torch.bfloat16)
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.array(value, order="C"))
    is_foreign = not isinstance(value, Tensor) and hasattr(value, "__dlpack__")
    return from_dlpack(value) if is_foreign else value
