"""What a kernel must return for a tensor, from the reference in core."""

import numpy as np
import torch

from layerdiff.kernels import Batch
from layerdiff_core import rows as core

EXACT_FIELDS = ("hash", "nan", "posinf", "neginf", "zeros", "masked", "reserved", "min", "max")


def as_array(tensor, width):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.numpy().reshape(-1, width)


def finish(batch):
    batch.seal()
    return batch.collect()


def summarize(tensor, width):
    batch = Batch()
    batch.add(tensor, width)
    return finish(batch)[0]


def assert_rows(found, matrix):
    expected = core.summarize(matrix)
    for field in EXACT_FIELDS:
        np.testing.assert_array_equal(found[field], expected[field], field)
    # Float32 sums err in proportion to the magnitudes summed. Denormals have a fixed step.
    width = matrix.shape[1]
    limit = 2e-6 * expected["norm"].astype(np.float64) + 3e-45 * width
    assert (np.abs(found["norm"] - expected["norm"]) <= limit).all()
    for field in ("buckets", "bands"):
        assert (limit * width**0.5 >= np.abs(found[field] - expected[field]).T).all(), field


def assert_top(found, matrix):
    with np.errstate(all="ignore"):
        expected = core.summarize_logits(matrix)
    np.testing.assert_array_equal(found["ids"], expected["ids"])
    np.testing.assert_array_equal(found["values"], expected["values"])
    np.testing.assert_allclose(found["logsumexp"], expected["logsumexp"], rtol=1e-6, atol=2e-6)
