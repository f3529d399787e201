"""Run by test_triton.py. Compiles the fused kernel ahead of time, which needs no GPU."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from layerdiff.kernels.gpu.triton_kernel import summarize_rows

for element in sys.argv[2:]:
    types = [f"*{element}", "i64", "*i32", "i64", "i64", "i64", "i32", "i32", "constexpr"]
    signature = dict(zip(summarize_rows.arg_names, types, strict=True))
    source = ASTSource(summarize_rows, signature, {"LINES": 4})
    kernel = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32))
    target = next(line for line in kernel.asm["ptx"].splitlines() if line.startswith(".target"))
    print(element, target.split()[1], len(kernel.asm["cubin"]))
