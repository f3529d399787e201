"""The GPU kernel without a GPU: interpreted, and compiled ahead of time."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.requirements import missing

HERE = Path(__file__).parent
SHARED_SUMMARY = "test_a_shared_summary_puts_each_pieces_rows_in_their_place"


def run(*arguments, **variables):
    if not find_spec("triton"):
        missing("Triton", "On Linux, run `pip install triton`.")
    command, root = [sys.executable, *arguments], HERE.parents[1]
    done = subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-6000:]
    return done.stdout.decode()


@pytest.mark.slow
def test_the_interpreted_kernel_passes_the_tests_of_every_path():
    files = [HERE / "test_agreement.py", HERE / "interpreted_trial.py"]
    files += [f"{HERE.parent}/graphs/test_engine_graphs.py::{SHARED_SUMMARY}"]
    options = ["-q", "-p", "no:cacheprovider", "-k", "not logits and not fingerprint"]
    options += ["-W", "ignore::RuntimeWarning"]  # the interpreter computes NaN with NumPy
    examples = os.environ.get("KERNEL_EXAMPLES", "4")
    run("-m", "pytest", *options, *files, TRITON_INTERPRET="1", KERNEL_EXAMPLES=examples)


@pytest.mark.slow
def test_the_kernel_compiles_for_hopper(tmp_path):
    elements = ["fp32", "bf16", "fp16", "i64", "i32", "u8", "fp8e4nv", "fp8e5"]
    output = run(HERE / "compile_for_gpu.py", "90", *elements, TRITON_CACHE_DIR=str(tmp_path))
    built = [line.split() for line in output.splitlines()]
    assert [element for element, _, _ in built] == elements
    assert all(target.startswith("sm_90") and int(size) > 0 for _, target, size in built)
