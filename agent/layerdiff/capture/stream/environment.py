"""What a process runs on. Only listed facts are read, so no secret of the environment gets in."""

import os
import platform
import sys

import layerdiff_core
from layerdiff.capture.state import launch
from layerdiff_core.records import ContextValue

_PACKAGES = ("transformers", "vllm", "sglang", "triton", "flash_attn", "flashinfer", "numpy")
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "VLLM_ATTENTION_BACKEND", "NCCL_ALGO", "ONEDNN_DEFAULT_FPMATH_MODE",
)  # fmt: skip


def of_process() -> dict[str, ContextValue]:
    values: dict[str, ContextValue] = {
        "layerdiff": layerdiff_core.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    if command := launch.command():
        values["command"] = command
    for name in _PACKAGES:
        # Read the module's dict, since a lazy package's `__getattr__` would import more.
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            values[name] = str(version)
    return values | {name: os.environ[name] for name in _VARIABLES if name in os.environ}
