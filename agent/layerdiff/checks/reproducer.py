"""A failing call, saved as its tensors and a script that needs only torch and safetensors."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from layerdiff.checks.call import Call, Products, name_outputs
from layerdiff.checks.copies import storage_span
from layerdiff.checks.module_call import ModuleCall
from layerdiff.checks.operator_call import OperatorCall

_SCRIPT = '''"""Replays a call that failed a layerdiff check. Exits with 1 while it is wrong.

{usage}
"""

import importlib
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

FINDING = {finding!r}
NOT_SAVED = {missing!r}  # passed as None, so the replay may differ from the call
saved = load_file(Path(__file__).with_name("tensors.safetensors"))
sys.path.insert(0, "")


def tensor(key, shape, stride, device):
    return saved[key].to(device).as_strided(shape, stride)


def flat(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [each for item in value for each in flat(item)]
    return [value] if isinstance(value, torch.Tensor) else []


args = {args}
kwargs = {kwargs}
{setup}
with torch.no_grad():
    results = flat(run(*args, **kwargs)) or flat([args, kwargs])[{fallback}:]
got, expected = results[{index}].cpu().double(), saved["expected"].double()
width = expected.shape[-1] if expected.ndim else 1
got, expected = got.reshape(-1, width), expected.reshape(-1, width)
difference = torch.where(got == expected, 0, got - expected)
size = expected.nan_to_num(0, 0, 0).square().mean(1, keepdim=True).sqrt().clamp_min(1e-30)
overall = (difference / size).square().mean(1).sqrt().max()
peak = (difference / (expected.abs() + size)).abs().max()
error = torch.maximum(overall, peak / 5).item()
print(FINDING)
print(f"Now the worst row is off by {{error:.3g}}, and the limit is {limit:.3g}.")
sys.exit(0 if error <= {limit!r} else 1)
'''

_OPERATOR_USAGE = """    python replay.py [MODULE ...]

Each MODULE is imported first: name those that register the kernel."""
_OPERATOR_SETUP = """for name in sys.argv[1:]:
    importlib.import_module(name)
run = getattr(getattr(getattr(torch.ops, {0!r}), {1!r}), {2!r})"""
_MODULE_USAGE = """    python replay.py MODULE:FUNCTION

FUNCTION takes no arguments and returns the model, with its weights."""
_MODULE_SETUP = """if len(sys.argv) != 2 or ":" not in sys.argv[1]:
    print(__doc__)
    sys.exit(2)
home, builder = sys.argv[1].split(":")
run = getattr(importlib.import_module(home), builder)().get_submodule({0!r})"""


def save_reproducer(
    folder: Path, call: Call, expected: Products, product: str, limit: float, finding: str
) -> Path:
    """Returns the new folder, inside `folder`."""
    outputs = [name for name in expected if name.startswith("output")]
    name = product if product in outputs else next(iter(expected))
    source = Source()
    source.tensors["expected"] = expected[name].detach().cpu().contiguous().clone()
    fallback = 0
    if isinstance(call, OperatorCall):
        usage, setup = _OPERATOR_USAGE, _OPERATOR_SETUP.format(*call.op.split("."))
        fallback = call.first_written()
    else:
        usage, setup = _MODULE_USAGE, _MODULE_SETUP.format(call.module)
    if isinstance(call, ModuleCall) and name in outputs:
        outputs = list(name_outputs(call.output)) or outputs
    script = _SCRIPT.format(
        args=source.of(list(call.args)),
        kwargs=source.of(call.kwargs),
        usage=usage,
        setup=setup,
        finding=finding,
        missing=source.missing,
        index=outputs.index(name) if name in outputs else 0,
        fallback=fallback,
        limit=limit,
    )
    folder.mkdir(parents=True, exist_ok=True)
    label = re.sub(r"[^\w.]+", "_", call.op or call.module or call.cls, flags=re.ASCII)[-100:]
    made = Path(tempfile.mkdtemp(prefix=f"{label.lstrip('.')}-", dir=folder))
    save_file(source.tensors, made / "tensors.safetensors", metadata={"format": "pt"})
    (made / "replay.py").write_text(script, encoding="utf-8")
    return made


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
