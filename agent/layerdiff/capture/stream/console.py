"""LAYERDIFF_CONSOLE: one line on stderr for each recorded call, made from its summaries."""

import numpy as np

from layerdiff.capture.state.context import laid_over
from layerdiff_core.notices import notify
from layerdiff_core.records import Pass


def show(item: Pass) -> None:
    for call in item.layout.calls:
        if call.outputs:
            tags = laid_over(item.context, call.context).items()
            words = [f"step={item.step}", call.module or item.root, *(f"{k}={v}" for k, v in tags)]
            notify(" ".join([*words, _statistics(item, call.outputs[0][1])]))


def _statistics(item: Pass, tensor: int) -> str:
    spec, rows = item.layout.tensors[tensor], item.rows_of(tensor)
    words = [f"shape={list(spec.shape)}", f"dtype={spec.dtype}"]
    counts = {key: int(rows[key].sum()) for key in ("nan", "posinf", "neginf", "masked")}
    if ordinary := spec.rows * spec.width - sum(counts.values()):
        words += [
            f"min={rows['min'].min():.6g}",
            f"max={rows['max'].max():.6g}",
            f"mean={rows['buckets'].sum(dtype=np.float64) / ordinary:.6g}",
            f"norm={np.linalg.norm(rows['norm'].astype(np.float64)):.6g}",
        ]
    return " ".join([*words, *(f"{key}={count}" for key, count in counts.items() if count)])
