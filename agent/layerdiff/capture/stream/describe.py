"""Describes torch's settings and a model, leaving out whatever may be a secret."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from layerdiff.capture.model.inspection import (
    attributes_of,
    config_of,
    peek,
    transformers_method,
    uncompiled,
    wrapped_layer,
)
from layerdiff.capture.model.module_info import uncompiled_path
from layerdiff.capture.model.quantization import declared_scheme
from layerdiff.capture.stream.environment import of_process
from layerdiff.kernels import UnreadableTensor, fingerprint
from layerdiff.kernels.tensors import isolated
from layerdiff.kernels.weights.quantization import SAMPLED_ROWS, Grid, find_grid
from layerdiff_core.events import Environment, Fingerprint, ModelDescription
from layerdiff_core.format.limits import storable
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.records import ContextValue

_FLAGS = {
    "tf32.matmul": lambda: torch.backends.cuda.matmul.allow_tf32,
    "tf32.cudnn": lambda: torch.backends.cudnn.allow_tf32,
    "matmul_precision": torch.get_float32_matmul_precision,
    "reduced_reduction.fp16": lambda: bool(
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
    ),
    "reduced_reduction.bf16": lambda: bool(
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    ),
    "deterministic": torch.are_deterministic_algorithms_enabled,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cpu_capability": lambda: torch.backends.cpu.get_cpu_capability(),
    "threads": torch.get_num_threads,
}
_SECRET_KEY = re.compile(
    r"(?i)(^|_)(secret|password|passwd|credentials?|auth|api_?key)(_|$)|token$"
)
_GENERATION = (
    "do_sample", "temperature", "top_k", "top_p", "min_p", "num_beams", "repetition_penalty",
    "presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "length_penalty", "seed",
)  # fmt: skip
_LONGEST_VALUE = 4000
_LONGEST_WORD = 24  # such as an activation's name; longer text may be a prompt


def environment(root: Module | None) -> Environment:
    """Call it on the model's thread, where autocast is in force."""
    values = of_process() | {"torch": str(torch.__version__)}
    values |= {key: v for key in ("cuda", "hip") if (v := getattr(torch.version, key, None))}
    for key, read in _FLAGS.items():
        try:
            values[key] = read()
        except (AttributeError, RuntimeError) as error:
            pass_on_interrupt(error)  # torch raises if old and new settings were mixed
    weights = [] if root is None else list(root.parameters())
    if weights:
        device = weights[0].device
        values["device"] = torch.cuda.get_device_name(device) if weights[0].is_cuda else device.type
        values["dtype"] = ",".join(sorted({str(w.dtype).removeprefix("torch.") for w in weights}))
        if quantization := _quantization(root, weights):
            values["quantization"] = quantization
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            values["autocast"] = str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
    if root is not None:
        values["training"] = bool(peek(root, "training"))
        if attention := peek(config_of(root), "_attn_implementation_internal"):
            values["attention"] = str(attention)
    return Environment(values=values)


def _quantization(root: Module | None, weights: list[Parameter]) -> str:
    """As declared, or from a few matrices in the middle. Those on a device are not read."""
    schemes = Counter(filter(None, map(declared_scheme, root.modules() if root else ())))
    if schemes:
        return str(schemes.most_common(1)[0][0])
    if method := peek(config_of(root), "quantization_config") if root else None:
        settings = method if isinstance(method, dict) else attributes_of(method)
        name = settings.get("quant_method")
        if isinstance(name := peek(name, "_value_", name), str):
            return storable(name)
    found, matrices = [], [w for w in weights if not is_lazy(w) and w.ndim == 2]
    for weight in matrices[len(matrices) // 2 :][:3]:
        library = type(weight).__module__.partition(".")[0]
        if library == "torchao":
            found.append(f"torchao {type(weight).__name__}")
        elif weight.element_size() == 1 or not weight.is_floating_point():
            found.append(str(weight.dtype).removeprefix("torch."))
        elif type(weight) is Parameter and weight.is_cpu and weight.layout is torch.strided:
            is_there = weight.untyped_storage().nbytes() >= weight.nbytes
            if is_there and min(weight.shape) >= SAMPLED_ROWS and (grid := _grid_of(weight)):
                found.append(f"weights rounded to about {grid}")
    return next(iter(found), "")


@isolated
def _grid_of(weight: Tensor) -> Grid | None:
    return find_grid(weight.detach()[:: len(weight) // SAMPLED_ROWS].float().contiguous().numpy())


def model_description(root: Module, name: str) -> tuple[ModelDescription, dict[str, Tensor]]:
    """The description, and the weights that it still lacks because reading them would wait."""
    config, modules = config_of(root), dict(root.named_modules())
    # An engine's LoRA wrapper stands for its layer, so it gets that layer's weights.
    wrapped: dict[str, str] = {
        f"{p}.base_layer": p for p, m in modules.items() if wrapped_layer(m) is not m
    }

    def unwrapped(weight: str) -> str:
        owner, dot, name = weight.rpartition(".")
        return wrapped.get(owner, owner) + dot + name

    description = ModelDescription(
        root=name,
        source=_without_password(str(peek(config, "_name_or_path", ""))),
        config=_config(config),
        modules={
            _path(path): storable(type(module).__name__)
            for path, module in modules.items()
            if uncompiled(module) is module and path not in wrapped
        },
        attributes={
            _path(path): found
            for path, module in root.named_modules()
            if (found := _attributes(module))
        },
        input_rounding={
            _path(path): scheme.inputs.as_rounding()
            for path, module in root.named_modules()
            if (scheme := declared_scheme(module)) and scheme.inputs
        },
    )
    tensors = (
        *root.named_parameters(remove_duplicate=False),
        *root.named_buffers(remove_duplicate=False),
    )
    weights = {_path(unwrapped(path)): t for path, t in tensors if not is_lazy(t)}
    add_fingerprints(description, {path: t for path, t in weights.items() if t.is_cpu})
    return description, {path: t for path, t in weights.items() if not t.is_cpu}


def add_fingerprints(description: ModelDescription, weights: dict[str, Tensor]) -> None:
    taken: dict[int, Fingerprint] = {}  # tied weights are read once
    for path, tensor in weights.items():
        try:
            if id(tensor) not in taken:
                taken[id(tensor)] = fingerprint(tensor)
        except UnreadableTensor:  # offloaded or packed
            continue
        description.weights[path] = taken[id(tensor)]


def generation_settings(settings: Mapping[str, object]) -> Environment:
    values = {
        key: settings[key] for key in _GENERATION if type(settings.get(key)) in (bool, int, float)
    }
    if "do_sample" in settings:  # transformers leaves its default unset
        values["do_sample"] = bool(settings["do_sample"])
    return Environment(
        values={f"generation.{key}": _plain(value, 0) for key, value in values.items()}
    )


def _attributes(module: Module) -> dict[str, ContextValue]:
    return {
        storable(name): _plain(value, 0)
        for name, value in vars(module).items()
        if isinstance(name, str)
        and (
            type(value) in (bool, float)
            or (type(value) is int and abs(value) < 1 << 63)
            or (type(value) is str and len(value) <= _LONGEST_WORD)
        )
        and not (name.startswith("_") or name == "training" or _SECRET_KEY.search(name))
    }


def _path(path: str) -> str:
    return storable(uncompiled_path(path))


def _config(config: Any) -> dict[str, Any]:
    if to_dict := transformers_method(config, "to_dict"):
        config = to_dict()
    plain = _plain(config if isinstance(config, dict) else attributes_of(config), 0)
    return {key: value for key, value in plain.items() if len(json.dumps(value)) <= _LONGEST_VALUE}


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, dict) and depth < 6:
        pairs = ((storable(str(key)), item) for key, item in value.items())
        return {key: _plain(item, depth + 1) for key, item in pairs if not _SECRET_KEY.search(key)}
    if isinstance(value, (list, tuple)) and depth < 6:
        return [_plain(item, depth + 1) for item in value]
    if (
        value is None
        or type(value) in (bool, int)
        or (type(value) is float and math.isfinite(value))
    ):
        return value
    if isinstance(value, (str, float, torch.dtype, Path)):
        return _without_password(str(value))
    return type(value).__name__


def _without_password(text: str) -> str:
    return storable(re.sub(r"(://)[^/@\s]*@|(?<=\S)\?\S*=\S*", r"\1", text))
