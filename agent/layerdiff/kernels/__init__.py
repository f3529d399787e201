"""Turns tensors into row summaries. Every kernel matches `layerdiff_core.rows`."""

from layerdiff.kernels.batch import Batch
from layerdiff.kernels.choice import available_kernels
from layerdiff.kernels.tensors import UnreadableTensor
from layerdiff.kernels.weights.fingerprints import fingerprint

__all__ = ["Batch", "UnreadableTensor", "available_kernels", "fingerprint"]
