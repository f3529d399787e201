"""The cheap check for NaN that covers the output of every request, sampled or not."""

import secrets
import time
from functools import partial

import numpy as np
from torch import Tensor

from layerdiff.capture.hooks.recording import Origin
from layerdiff.capture.model.adapter import HostCopy
from layerdiff.capture.model.module_info import ModuleInfo
from layerdiff.capture.state import control
from layerdiff.capture.stream import writer
from layerdiff.capture.trace.shapes import TOKENS, Axis
from layerdiff.capture.trace.tokens import NONFINITE_ROWS, TokenTable
from layerdiff.kernels.tensors import isolated, plain
from layerdiff_core.naming import anonymous_names
from layerdiff_core.records import TOKEN, Call, Layout, Pass, Segment, TensorSpec, TokenFlag
from layerdiff_core.rows import summarize

SLOT = "row maximum"


def leaves_rows_unread(origin: Origin) -> bool:
    """Whether the tape skips some rows. On a CPU it checks thinned rows for NaN itself."""
    thinned = origin.choice is not None and origin.choice.is_thinned and HostCopy.saw_device
    return thinned or control.current(origin.model.run).sample < 1


@isolated
def peaks_of(output: Tensor) -> Tensor:
    """Each row's maximum. It shows NaN and +Inf, and ignores the -Inf that masks logits."""
    return plain(output).amax(-1)


def watch(origin: Origin, info: ModuleInfo, peaks: Tensor) -> None:
    finding = partial(_finding, origin, origin.model.name, info, HostCopy(peaks), time.time())
    writer.current(origin.model.run).add_later(finding)


def _finding(
    origin: Origin, root: str, info: ModuleInfo, peaks: HostCopy, when: float
) -> Pass | None:
    """A pass that holds only the bad rows' maxima. Their tokens have names that match nothing."""
    values = peaks.numpy().reshape(-1)
    if np.isfinite(values).all():
        return None
    fed, grid = origin.feed.tokens, origin.feed.grid
    count = grid.batch * grid.length
    if count:
        tokens = fed.table[:count]
        axis = TOKENS if len(values) == count else Axis("last")
        if (
            len(values) not in (count, tokens["sequence"].max() + 1)
            and not len(values) % grid.batch
        ):
            axis = Axis("tail", min(len(values) // grid.batch, grid.length))
        rows = TokenTable(tokens, grid, 0).places(axis)
        unread = ~fed.wanted(tokens) & (tokens["flags"] & TokenFlag.PADDING == 0)
        if origin.choice is not None and HostCopy.saw_device:
            unread |= fed.wanted(tokens) & ~origin.choice.kept(count)
        rows[~unread | (rows >= len(values))] = -1
    else:
        tokens, rows = np.zeros(len(values), TOKEN), np.arange(len(values), dtype=np.int32)
        tokens["sequence"] = rows * grid.batch // len(values)
    bad = np.flatnonzero((rows >= 0) & ~np.isfinite(values[rows]))[:NONFINITE_ROWS]
    if not len(bad):
        return None
    tokens = tokens[bad]
    requests = fed.requests and tuple(fed.requests[n] for n in tokens["sequence"].tolist())
    tokens["name"] = anonymous_names(len(bad), secrets.token_hex(8))
    tokens["previous"], tokens["id"], tokens["flags"] = 0, -1, TokenFlag.ANONYMOUS
    tokens["sequence"] = np.arange(len(bad))
    spec = TensorSpec("float32", (len(bad),), len(bad), (Segment(1),), axis=0)
    return Pass(
        root=root,
        step=origin.step,
        layout=Layout((Call(info.path, info.cls, -1, (), ((SLOT, 0),)),), (spec,)),
        tokens=tokens,
        axes=np.arange(len(bad), dtype=np.int32)[None],
        rows=summarize(values[rows[bad], None]),
        requests=requests,
        time=when,
    )
