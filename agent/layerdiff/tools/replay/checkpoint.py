"""A Hugging Face checkpoint's files, from which tensors are read one at a time."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from layerdiff.tools.replay.quantized import Quantized, Scheme, Shape
from layerdiff.tools.replay.recording import ReplayError
from layerdiff_core.errors import first_line

ALL_ROWS = slice(None)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FIX = "Name a Hugging Face checkpoint or folder with --model."


class Checkpoint:
    """Opening it reads only the config. Code that comes with a checkpoint is never run."""

    # Changes a parameter, or some of its rows, to the values that the engine had.
    as_served: Callable[[str, Tensor, slice], Tensor] | None = None

    def __init__(self, source: str, revision: str | None = None) -> None:
        folder = Path(source).expanduser()
        self.source = str(folder) if folder.exists() else source
        self.revision = revision
        if folder.is_file() or (not folder.exists() and source.startswith(("/", ".", "~"))):
            problem = "is a file, not a folder" if folder.is_file() else "does not exist"
            raise ReplayError(f'The checkpoint "{source}" {problem}. {_FIX}')
        if folder.is_dir() and not (folder / "config.json").exists():
            raise ReplayError(f'The folder "{source}" has no config.json. {_FIX}')
        self.config = self.load(transformers.AutoConfig, "model")
        self.scheme = Scheme(getattr(self.config, "quantization_config", None) or {})

    def load(self, loader: Any, what: str) -> Any:
        """The config, the tokenizer or the like, by its class in transformers."""
        try:
            return loader.from_pretrained(
                self.source, revision=self.revision, trust_remote_code=False
            )
        except (OSError, ValueError, ImportError) as error:
            if "trust_remote_code" in str(error):
                raise ReplayError(
                    f'The {what} of "{self.source}" needs its own code, which layerdiff never '
                    "runs. Upgrade transformers, or name a converted checkpoint with --model."
                ) from None
            cause = first_line(error)
            raise ReplayError(f'Cannot load the {what} "{self.source}": {cause} {_FIX}') from error

    @cached_property
    def files(self) -> list[Path]:
        """The shards. A download shows its progress, and keeps the files that it has finished."""
        for single in _WEIGHT_FILES:
            index = self._fetched(["config.json", f"{single}.index.json"]) / f"{single}.index.json"
            names = [single]
            if index.exists():
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            folder = self._fetched(["config.json", *names])
            missing = [name for name in names if not (folder / name).is_file()]
            if not missing:
                return [folder / name for name in names]
            if index.exists():
                raise ReplayError(f'"{self.source}" lacks {missing[0]}. Download it again.')
        raise ReplayError(f'"{self.source}" has no {" or ".join(_WEIGHT_FILES)}. {_FIX}')

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of every weight, once it is dequantized."""
        stored = {name: shape for name, (_, shape) in self._stored.items()}
        return stored | {name: weight.shape for name, weight in self._quantized.items()}

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized

    def has_rows(self, name: str) -> bool:
        """Whether `read` can take some of its rows without reading the others."""
        return name not in self._quantized or len(self.shapes[name]) == 3

    def read(self, name: str, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
        """A copy, so that no page of the file stays mapped."""
        if name in self._quantized:
            return self._quantized[name].decode(partial(self._read, None, rows)).to(dtype)
        return self._read(dtype, rows, name)

    def _read(self, dtype: torch.dtype | None, rows: slice, name: str) -> Tensor:
        path, shape = self._stored[name]
        if path.suffix == ".bin":
            stored = torch.load(path, map_location="cpu", mmap=True, weights_only=True)[name]
            return _copied(stored, rows if shape else ALL_ROWS, dtype)
        with safe_open(path, "pt") as file:
            return _copied(file.get_tensor(name), rows if shape else ALL_ROWS, dtype)

    @cached_property
    def _stored(self) -> dict[str, tuple[Path, Shape]]:
        return {name: (path, shape) for path in self.files for name, shape in _shapes(path).items()}

    @cached_property
    def _quantized(self) -> dict[str, Quantized]:
        shapes = {name: shape for name, (_, shape) in self._stored.items()}
        read: Callable[[str], Tensor] = partial(self._read, None, ALL_ROWS)
        return {weight.name: weight for weight in self.scheme.weights(shapes, read)}

    def _fetched(self, names: list[str]) -> Path:
        if Path(self.source).is_dir():
            return Path(self.source)
        try:
            folder = snapshot_download(self.source, revision=self.revision, allow_patterns=names)
        except OSError as error:
            cause = first_line(error)
            raise ReplayError(
                f'Cannot download "{self.source}": {cause} Run the command again to resume.'
            ) from error
        return Path(str(folder))


def _copied(tensor: Tensor, rows: slice, dtype: torch.dtype | None) -> Tensor:
    return (tensor if rows == ALL_ROWS else tensor[rows]).to(dtype or tensor.dtype, copy=True)


def _shapes(path: Path) -> dict[str, Shape]:
    try:
        if path.suffix == ".bin":
            tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        with safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise ReplayError(f"Cannot read {path}: {error}. Download it again.") from error
