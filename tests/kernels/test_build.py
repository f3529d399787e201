"""The wheel holds the native kernel where there is a compiler, and installs where there is none."""

import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.requirements import missing

LIBRARY = "layerdiff/kernels/cpu/_native.abi3.so"


def build_wheel(folder, **variables):
    if not find_spec("hatchling"):
        missing("hatchling", "Run `pip install hatchling`.")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    root, environment = Path(__file__).parents[2], os.environ | variables
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (wheel,) = folder.glob("*.whl")
    return wheel, done.stdout + done.stderr


@pytest.mark.slow
def test_the_wheel_has_a_kernel_that_loads_without_torch(tmp_path, extension):
    wheel, _ = build_wheel(tmp_path)
    assert "-cp310-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        library = Path(archive.extract(LIBRARY, tmp_path))
        has_tap = "layerdiff/engines/llama_cpp/libtap.so" in archive.namelist()
        assert "layerdiff_core/format/librow_codec.so" in archive.namelist()
        assert "layerdiff_analysis/align/libdistances.so" in archive.namelist()
    assert has_tap == (sys.platform == "linux")
    script = "import _native; assert 'baseline' in _native.instruction_sets()"
    subprocess.run([sys.executable, "-S", "-c", script], cwd=library.parent, check=True)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_the_wheel_is_pure(tmp_path, compiler):
    wheel, output = build_wheel(tmp_path, CC=compiler)
    assert wheel.name.endswith("-py3-none-any.whl")
    assert "will use torch operators" in output
    with zipfile.ZipFile(wheel) as archive:
        assert LIBRARY not in archive.namelist()
        assert "layerdiff/kernels/torch_summarizer.py" in archive.namelist()
