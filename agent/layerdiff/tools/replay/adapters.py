"""Applies PEFT's LoRA adapters to the reference, each to the passes of its own requests.

Hooks add the update, so the model keeps its paths and its weights can still be streamed.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import Linear, Module, functional

from layerdiff.engines.default.text_feed import given_conditions
from layerdiff.tools.replay.recording import ReplayError
from layerdiff_core.errors import first_line
from layerdiff_core.naming import lora_conditions

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_Update = tuple[Tensor, Tensor, float]  # A, B and their scale


class Adapters:
    def __init__(self, model: Module) -> None:
        self._model = model
        self._updates: dict[str, dict[Module, _Update]] = {"": {}}  # by the adapter's name
        self._hooked: set[Module] = set()
        self._active = ContextVar("adapter", default="")  # each pass has a context of its own

    def load(self, name: str, source: str) -> None:
        if name in self._updates:
            return
        try:
            updates = dict(self._read(source))
        except (OSError, ValueError, KeyError, AttributeError, SafetensorError) as error:
            raise ReplayError(
                f'the adapter "{name}" cannot be read from "{source}": {first_line(error)}'
            ) from error
        for module in updates.keys() - self._hooked:
            module.register_forward_hook(self._add_update)
        self._hooked |= updates.keys()
        self._updates[name] = updates

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Passes in the block get this adapter, and their rows get the names an engine gives."""
        active = self._active.set(name)
        conditions = given_conditions.set(lora_conditions(name))
        try:
            yield
        finally:
            self._active.reset(active)
            given_conditions.reset(conditions)

    def _read(self, source: str) -> Iterator[tuple[Module, _Update]]:
        folder = Path(source)
        if not folder.is_dir():
            if folder.is_absolute():
                raise FileNotFoundError("there is no such folder")
            folder = Path(str(snapshot_download(source, allow_patterns=[_CONFIG, _WEIGHTS])))
        config = json.loads((folder / _CONFIG).read_bytes())
        pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, matrix in load_file(folder / _WEIGHTS).items():
            if not (found := _MATRIX.fullmatch(key)):
                raise ValueError(f"{key} is no LoRA matrix of a linear layer")
            pairs[found[1]][found[2]] = matrix
        for path, pair in pairs.items():
            module, down, up = self._model.get_submodule(path), pair["A"], pair["B"]
            if not isinstance(module, Linear) or module.weight.shape != (len(up), down.shape[1]):
                raise ValueError(f"it does not fit {path}")
            yield module, (down, up, _scale(config, path, rank=len(down)))

    def _add_update(self, module: Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if (update := self._updates[self._active.get()].get(module)) is None:
            return output
        down, up, scale = update
        narrow = functional.linear(args[0], down.to(output))
        return output + functional.linear(narrow, up.to(output)) * scale


def _scale(config: dict[str, Any], path: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path))
    alpha: float = next(own, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
