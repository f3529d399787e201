import os

import pytest
import torch

from layerdiff.kernels import Batch
from layerdiff.kernels.cpu import native
from layerdiff.kernels.gpu.triton_trial import KERNELS
from tests.kernels.reference import finish
from tests.support.requirements import missing

# Triton chooses its interpreter on import, so test_triton.py runs these tests in a new process.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
NATIVE = ["avx512", "avx2", "baseline", "attributes"]
PATHS = ["triton"] if INTERPRETED else [*NATIVE, "torch"]
TRITON_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool]


@pytest.fixture
def extension():
    if not native.is_ready():
        missing("The native kernel", "Install a C compiler, then reinstall layerdiff.")
    yield native.extension
    native.extension.use_instruction_set(native.extension.instruction_sets()[0])
    native.configure()


@pytest.fixture(params=PATHS)
def kernel(request, monkeypatch):
    """Makes `Batch` use each path in turn. "torch" is what an accelerator gets without Triton."""
    name = request.param
    if name == "attributes":  # as on a torch without DLPack's exchange API or a thread pool
        request.getfixturevalue("extension")
        native.configure(dlpack=False, threads=False)
    elif name in NATIVE:
        extension = request.getfixturevalue("extension")
        if name not in extension.instruction_sets():
            pytest.skip(f"This processor has no {name}.")
        extension.use_instruction_set(name)
    else:
        monkeypatch.setenv("LAYERDIFF_KERNEL", name)
    if name == "triton":
        pass_trials()
    return name


def pass_trials():
    first = Batch()
    for dtype in TRITON_DTYPES:
        first.add(torch.ones(1, dtype=dtype), 1)
    finish(first)
    trusted = {dtype for (_, dtype), kernel in KERNELS.items() if kernel.trusted}
    assert trusted >= {torch.uint8 if dtype is torch.bool else dtype for dtype in TRITON_DTYPES}
