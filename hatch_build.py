"""Compiles the CPU kernel while the package is built. If that fails, the package goes without it.

`python hatch_build.py` rebuilds it in a checkout.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).parent / "agent" / "layerdiff" / "kernels"
LIBRARY = "_native.abi3.so"
# No -march and no -ffast-math: the processor is asked at run time, and NaN must stay NaN.
FLAGS = ["-O3", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math"]


class BuildFailed(Exception):
    pass


def compile_kernel(folder: Path) -> Path:
    """Build the extension in a folder. A process that has the old one loaded keeps it."""
    if sys.platform == "win32" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise BuildFailed("it needs a POSIX system and a Python with the stable ABI")
    sources = sorted(str(path) for path in (PACKAGE / "csrc").glob("*.c"))
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-lm"]
    headers = [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / LIBRARY
        command = [*_compiler(), *FLAGS, *headers, *sources, *linking, "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise BuildFailed(result.stderr.strip()[-2000:] or f"{command[0]} failed")
        return built.replace(folder / LIBRARY)


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command + shlex.split(os.environ.get("CFLAGS", ""))
    raise BuildFailed("no C compiler was found")


class KernelBuildHook(BuildHookInterface):
    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            if version == "editable":
                compile_kernel(PACKAGE)
                return
            self._scratch = tempfile.TemporaryDirectory()
            library = compile_kernel(Path(self._scratch.name))
        except (BuildFailed, OSError) as error:
            self.app.display_warning(f"layerdiff will use torch operators on the CPU: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["force_include"][str(library)] = f"layerdiff/kernels/{LIBRARY}"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{platform}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            self._scratch.cleanup()


if __name__ == "__main__":
    print(compile_kernel(PACKAGE))
