"""A row summary made from a tensor's min, max, mean and norm alone."""

import math
from hashlib import blake2b

import numpy as np

from layerdiff.arrays.importers.dump import Statistics
from layerdiff_core.events import Fingerprint, Unseen
from layerdiff_core.rows import BUCKETS, FLOAT16_MASK, MASK_MAGNITUDE, ROW, Rows, band_edges

LIMITS = Unseen(
    reason=(
        "This import holds only each tensor's min, max, mean and norm. Its errors are lower "
        "bounds, and equal statistics do not prove equal tensors. It cannot measure cosine, "
        "angle, KL, top-k or the error of one token, and a fault that keeps these four numbers, "
        "such as swapped rows, goes unseen."
    ),
    fix='Dump with the task "tensor", or record the run with LAYERDIFF_ENABLE=1.',
    blocks=False,
)
_COUNT_LIMIT = 2**32 - 1


def statistics_row(given: Statistics) -> Rows:
    """The whole tensor as one row. A count that is not known to be 0 is given as 1."""
    width = math.prod(given.shape)
    row = np.zeros(1, ROW)
    row["hash"] = _hash(given)
    extremes = (given.min, given.max)
    masks = [
        (math.isfinite(value) and abs(value) >= MASK_MAGNITUDE)
        or (given.dtype == "float16" and value == FLOAT16_MASK)
        for value in extremes
    ]
    row["nan"] = any(map(math.isnan, extremes))
    row["posinf"], row["neginf"] = given.max == math.inf, given.min == -math.inf
    row["masked"] = any(masks)
    row["zeros"] = min(width, _COUNT_LIMIT) if extremes == (0, 0) else 0

    ordinary = [v for v, mask in zip(extremes, masks, strict=True) if math.isfinite(v) and not mask]
    row["min"], row["max"] = min(ordinary, default=0), max(ordinary, default=0)
    # A mean or norm that took in a NaN, an Inf or a mask says nothing of the ordinary values.
    mean, norm = (
        value if len(ordinary) == 2 and value is not None and abs(value) < MASK_MAGNITUDE else None
        for value in (given.mean, given.norm)
    )
    row["norm"] = max(map(abs, ordinary), default=0) if norm is None else norm
    row["buckets"] = (mean or 0) * (width // BUCKETS + (np.arange(BUCKETS) < width % BUCKETS))
    row["bands"] = (mean or 0) * np.diff(band_edges(width))
    return row


def statistics_fingerprint(given: Statistics) -> Fingerprint:
    row = statistics_row(given)[0]
    return Fingerprint(
        dtype=given.dtype,
        shape=list(given.shape),
        hash=f"statistics:{_hash(given):016x}",
        norm=float(row["norm"]),
        buckets=row["buckets"].tolist(),
        nonfinite=int(row["nan"] + row["posinf"] + row["neginf"]),
    )


def _hash(given: Statistics) -> int:
    numbers = (given.min, given.max, given.mean, given.norm, given.digest)
    return int.from_bytes(blake2b(ascii(numbers).encode(), digest_size=8).digest(), "little")
