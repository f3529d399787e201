"""Compiles the CPU kernel, llama.cpp's tap and two small libraries while the package is built.

If that fails, the package goes without them. `python hatch_build.py` rebuilds them in a checkout.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).absolute().parent
KERNEL = Path("agent/layerdiff/kernels/cpu/_native.abi3.so")
TAP = Path("agent/layerdiff/engines/llama_cpp/libtap.so")
# These are plain C, and each has a twin in NumPy.
LIBRARIES = [
    Path("core/layerdiff_core/format/librow_codec.so"),
    Path("analysis/layerdiff_analysis/align/libdistances.so"),
]
# No -march and no -ffast-math: the processor is asked at run time, and NaN must stay NaN.
FLAGS = ["-O3", "-std=gnu11", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math"]
_FREE_OF_PYTHON = ("loops_", "rows", "view")  # the kernel's files that the tap shares


class BuildFailed(Exception):
    pass


def compile_libraries(root: Path) -> Iterator[Path]:
    """Build each library at its place under `root`, and yield that place."""
    if sys.platform == "win32" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise BuildFailed("it needs a POSIX system and a Python with the stable ABI")
    shared_header = ROOT / LIBRARIES[0].parent / "csrc"
    for library in LIBRARIES:
        # Without contraction they round as their twins do.
        _link(
            [*_sources(library), f"-I{shared_header}", "-ffp-contract=off", "-lm"], root / library
        )
        yield library
    headers = [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    with tempfile.TemporaryDirectory() as scratch:
        sources = _sources(KERNEL)
        _run([*FLAGS, *headers, "-c", *sources], scratch)
        objects = {source.stem: Path(scratch, f"{source.stem}.o") for source in sources}
        linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-lm"]
        _link([*objects.values(), *linking], root / KERNEL)
        yield KERNEL
        if sys.platform == "linux":  # it relies on LD_PRELOAD
            shared = [path for name, path in objects.items() if name.startswith(_FREE_OF_PYTHON)]
            # -fexceptions: llama.cpp's C++ exceptions pass through the wrappers.
            options = ["-fexceptions", "-pthread", "-Wl,--no-undefined", "-lm", "-ldl"]
            _link([*_sources(TAP), *shared, *options], root / TAP)
            yield TAP


def _sources(library: Path) -> list[Path]:
    return sorted((ROOT / library.parent / "csrc").glob("*.c"))


def _link(arguments: list[str | Path], library: Path) -> None:
    """The file is replaced whole, so a process that has the old one loaded keeps it."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        _run([*FLAGS, "-shared", *arguments, "-o", library.name], scratch)
        Path(scratch, library.name).replace(library)


def _run(arguments: list[str | Path], folder: str) -> None:
    command = [*_compiler(), *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildFailed(result.stderr.strip()[-2000:] or f"{command[0]} failed")


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if found := shutil.which(command[0]):
            return [
                os.path.abspath(found),
                *command[1:],
                *shlex.split(os.environ.get("CFLAGS", "")),
            ]
    raise BuildFailed("no C compiler was found")


class KernelBuildHook(BuildHookInterface):
    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        root = ROOT if version == "editable" else Path(self._scratch.name)
        built: list[Path] = []
        try:
            built.extend(compile_libraries(root))
        except (BuildFailed, OSError) as error:
            outcome = (
                "cannot record llama.cpp"
                if KERNEL in built
                else "will use torch operators on the CPU"
            )
            self.app.display_warning(f"layerdiff {outcome}: {error}")
        if built and version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"] |= {str(root / n): "/".join(n.parts[1:]) for n in built}
            build_data["pure_python"] = False
            build_data["tag"] = f"cp310-abi3-{platform}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            self._scratch.cleanup()


if __name__ == "__main__":
    print(*compile_libraries(ROOT), sep="\n")
