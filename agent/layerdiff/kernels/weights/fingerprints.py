"""A weight's fingerprint: the summary of all its values as one flat row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerdiff.kernels import torch_ops
from layerdiff.kernels.choice import uses_native, uses_triton
from layerdiff.kernels.cpu import native
from layerdiff.kernels.gpu.triton_trial import kernel_for
from layerdiff.kernels.streams import current_stream, on_stream, work_beside
from layerdiff.kernels.tensors import isolated, plain
from layerdiff_core.events import Fingerprint
from layerdiff_core.rows import BUCKETS, ROW, Rows

# A multiple of the bucket count, so that the buckets of the pieces add up.
_PIECE = BUCKETS << 15
_FUSED_PIECE = BUCKETS << 10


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
        work_beside(values.device)
    flat = values.reshape(-1)
    stream = current_stream(flat.device)
    with on_stream(stream):  # Triton launches on the current device
        pieces = _fused(flat, stream)
        for start in range(len(flat) if pieces else 0, len(flat), _PIECE):
            pieces.append(
                torch_ops.summarize(flat[None, start : start + _PIECE].contiguous(), start)
            )
        return torch.cat(pieces).cpu().numpy().view(ROW)[:, 0] if pieces else np.zeros(0, ROW)


def _fused(flat: Tensor, stream: Any) -> list[Tensor]:
    """Summarize all whole pieces in one launch. Return [] where there is no fused kernel."""
    count = len(flat) // _FUSED_PIECE
    wanted = count and uses_triton(flat.device) and len(flat) < 1 << 31 and flat.is_contiguous()
    wanted = wanted and flat.dtype is not torch.bool
    kernel = kernel_for(flat.device, flat.dtype, stream) if wanted else None
    if kernel is not None:
        kernel.judge()
    if kernel is None or not kernel.trusted:
        return []
    results = torch.empty(count, torch_ops.ROW_WORDS, dtype=torch.int32, device=flat.device)
    end = count * _FUSED_PIECE
    kernel.launch(flat[:end], results, 0, (_FUSED_PIECE, 0, _FUSED_PIECE), as_one_row=True)
    return [results, torch_ops.summarize(flat[None, end:], end)] if end < len(flat) else [results]
