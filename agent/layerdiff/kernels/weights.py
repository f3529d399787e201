"""A weight's fingerprint: the summary of all its values as one flat row."""

import numpy as np
import torch
from torch import Tensor

from layerdiff.kernels import native, torch_ops
from layerdiff.kernels.choice import uses_native
from layerdiff.kernels.streams import stay_out_of_graph_capture
from layerdiff.kernels.tensors import isolated, plain
from layerdiff_core.events import Fingerprint
from layerdiff_core.rows import BUCKETS, ROW, Rows

# A multiple of the bucket count, so that the buckets of the pieces add up.
_PIECE = BUCKETS << 15


@isolated
def fingerprint(tensor: Tensor) -> Fingerprint:
    """Summarize a weight or buffer. This waits for the device."""
    pieces = _summarize_pieces(plain(tensor))
    held = getattr(tensor, "_local_tensor", tensor)  # a DTensor's shape is of all its shards
    dtype, shape = str(held.dtype).removeprefix("torch."), list(held.shape)
    return Fingerprint(
        dtype=dtype,
        shape=shape,
        hash=f"{int(pieces['hash'].sum(dtype=np.uint64)):016x}",
        norm=float(np.linalg.norm(pieces["norm"].astype(np.float64))),
        buckets=pieces["buckets"].sum(axis=0, dtype=np.float64).tolist(),
        nonfinite=sum(int(pieces[kind].sum()) for kind in ("nan", "posinf", "neginf")),
    )


def _summarize_pieces(values: Tensor) -> Rows:
    if uses_native() and (rows := native.extension.summarize_pieces(values, _PIECE)):
        return np.frombuffer(rows, ROW)
    if values.is_cuda:
        stay_out_of_graph_capture()
    flat = values.reshape(-1)
    starts = range(0, len(flat), _PIECE)
    pieces = [torch_ops.summarize(flat[None, s : s + _PIECE].contiguous(), s) for s in starts]
    return torch.cat(pieces).cpu().numpy().view(ROW)[:, 0] if pieces else np.zeros(0, ROW)
