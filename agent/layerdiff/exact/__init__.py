"""Exact comparison of two whole tensors, in float64 and in bounded memory."""

from layerdiff.exact.blocks import ShapeError
from layerdiff.exact.metrics import TensorComparison, compare_tensors
from layerdiff.exact.mismatch import Mismatch, MismatchError, assert_close, diagnose_mismatch

__all__ = [
    "Mismatch",
    "MismatchError",
    "ShapeError",
    "TensorComparison",
    "assert_close",
    "compare_tensors",
    "diagnose_mismatch",
]
