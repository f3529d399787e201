"""Saves a call as its tensors, and a script that needs only torch and safetensors."""

import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from layerdiff.rerun.copies import storage_span
from layerdiff_core.private_files import make_folders

_SCRIPT = '''"""Replays a call that layerdiff found at fault. Exits with 1 while it is wrong.

{usage}
"""

import importlib
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

NOT_SAVED = {missing!r}  # passed as None, so the replay may differ from the call
here = Path(__file__).parent
saved = load_file(here / "tensors.safetensors")
sys.path.insert(0, "")


def find(name):
    home, _, inner = name.partition(":")
    return getattr(importlib.import_module(home), inner)


def tensor(key, shape, stride, device):
    return saved[key].to(device).as_strided(shape, stride)


def cache(layer, keys, values):
    made = find("transformers:DynamicCache")()
    made.update(keys, values, layer)
    return made


def flat(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [each for item in value for each in flat(item)]
    return [value] if isinstance(value, torch.Tensor) else []


args = {args}
kwargs = {kwargs}
{body}'''


class Source:
    """Arguments as Python source. Only exact built-in types are written, by `repr`."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.missing: list[str] = []

    def of(self, value: Any) -> str:
        if isinstance(value, Tensor):
            key = f"input{sum(name.startswith('input') for name in self.tensors)}"
            self.tensors[key] = storage_span(value).cpu().clone()
            return f"tensor{key, list(value.shape), list(value.stride()), str(value.device)}"
        if isinstance(value, list):
            return "[" + ", ".join(map(self.of, value)) + "]"
        if isinstance(value, tuple):
            return "(" + "".join(f"{self.of(item)}, " for item in value) + ")"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.of(k)}: {self.of(v)}" for k, v in value.items()) + "}"
        if type(value) is float and not math.isfinite(value):
            return f"float({str(value)!r})"
        if value is None or type(value) in (bool, int, float, complex, str):
            return repr(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        self.missing.append(type(value).__name__)
        return "None"


def write_reproducer(
    folder: Path,
    label: str,
    source: Source,
    arguments: tuple[Any, Any],
    usage: str,
    body: str,
    tensors: Mapping[str, Mapping[str, Tensor]],
    texts: Mapping[str, str] | None = None,
) -> Path:
    """Return the new folder, inside `folder`. The script defines the arguments, then runs `body`.

    `tensors` and `texts` are by file. The script reads the file "tensors" into `saved`.
    """
    args, kwargs = source.of(list(arguments[0])), source.of(arguments[1])
    script = _SCRIPT.format(
        usage=usage, missing=source.missing, args=args, kwargs=kwargs, body=body
    )
    make_folders(folder)
    label = re.sub(r"[^\w.]+", "_", label, flags=re.ASCII)[-100:]
    made = Path(tempfile.mkdtemp(prefix=f"{label.lstrip('.')}-", dir=folder))
    for name, own in tensors.items():
        copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in own.items()}
        copies |= source.tensors if name == "tensors" else {}
        save_file(copies, made / f"{name}.safetensors", metadata={"format": "pt"})
    for name, text in {"replay.py": script, **(texts or {})}.items():
        (made / name).write_text(text, encoding="utf-8")
    for file in made.iterdir():
        file.chmod(0o600)
    return made
