"""Making a stored run smaller. Tokens with the lowest names keep their rows."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.config.typed_text import format_size
from layerdiff_core.errors import LayerdiffError
from layerdiff_core.format.archive import write_archive
from layerdiff_core.format.codec import encode_frame
from layerdiff_core.format.frame import Frame, RunInfo
from layerdiff_core.records import UNMAPPED, Layout, Pass, TokenFlag

_FRAME_PASSES = 1000


class Thinned(NamedTuple):
    data: bytes  # an exported run
    kept: int  # distinct tokens
    total: int


def thinned_archive(run: RunInfo, frames: Callable[[], Iterable[Frame]], size: int) -> Thinned:
    """`frames` is read twice. The result is a run of its own, with no whole tensors."""
    costs: dict[int, int] = {}
    anchors: dict[str, int] = {}  # by root: the lowest name with a row in the model's output
    for item in (item for frame in frames() for item in frame.passes):
        names = item.tokens["name"][(item.axes >= 0).any(axis=0) & _is_real(item)].tolist()
        for name in names:
            costs[name] = costs.get(name, 0) + item.rows.nbytes // len(names)
        for name in _lowest_with_output(item):
            anchors[item.root] = min(name, anchors.get(item.root, name))
    always = np.array(list(anchors.values()), np.uint64)
    ordered = sorted(costs)
    # In a file a row takes over a third of its room in memory, so this many is too many.
    high = min(
        int(np.searchsorted(np.cumsum([costs[n] for n in ordered]), 3 * size)) + 1, len(costs)
    )
    if not high:
        raise LayerdiffError(f'Run "{run.name}" has no rows of tokens, so it cannot be thinned.')
    held = _joined(_thinned(frame, ordered[high - 1], always) for frame in frames())
    low, best, smallest = 1, None, 0
    while low <= high:
        count = (low + high) // 2
        digest = hashlib.blake2b(f"{run.id} {count}".encode(), digest_size=16).hexdigest()
        info = run.model_copy(update={"id": digest})
        parts = (replace(_thinned(frame, ordered[count - 1], always), run=info) for frame in held)
        data = b"".join(write_archive(info, map(encode_frame, parts)))
        if len(data) <= size:
            low, best = (
                count + 1,
                Thinned(data, len({*ordered[:count], *anchors.values()}), len(costs)),
            )
        else:
            high, smallest = count - 1, len(data)
    if best is None:
        raise LayerdiffError(
            f'One token of "{run.name}" already takes {format_size(smallest)}. Allow more, or '
            "record fewer modules with LAYERDIFF_INCLUDE."
        )
    return best


def _joined(frames: Iterable[Frame]) -> list[Frame]:
    """Passes of one frame share their layouts. A gap, which is a lost frame, stays one."""
    joined: list[Frame] = []
    before = None
    for frame in frames:
        last = joined[-1] if joined and joined[-1].stream == frame.stream else None
        gap = frame.seq - before - 1 if last and before is not None else frame.seq
        if last and not gap and len(last.passes) < _FRAME_PASSES:
            last.passes += frame.passes
            last.events = last.events + frame.events
        else:
            is_trimmed = frame.resumes_at > 0
            seq = (last.seq + 1 if last else 0) + (0 if is_trimmed else gap)
            joined.append(replace(frame, seq=seq, resumes_at=0))
        before = frame.seq
    return joined


def _lowest_with_output(item: Pass) -> list[int]:
    """Often only a sequence's last token has a row in the output, which a pass needs compared."""
    tops = [call for call in item.layout.calls if call.parent < 0]
    specs = (item.layout.tensors[tensor] for call in tops[-1:] for _, tensor in call.outputs)
    for spec in specs:
        if spec.axis != UNMAPPED:
            names = item.tokens["name"][(item.axes[spec.axis] >= 0) & _is_real(item)]
            return [int(names.min())] if len(names) else []
    return []


def _thinned(frame: Frame, highest: int, always: NDArray[np.uint64]) -> Frame:
    return replace(frame, passes=[thinned_pass(item, highest, always) for item in frame.passes])


def _is_real(item: Pass) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
    return np.asarray(item.tokens["flags"] & int(TokenFlag.PADDING) == 0)


def thinned_pass(item: Pass, highest: int, always: NDArray[np.uint64]) -> Pass:
    """Every token keeps its id and its log-probability."""
    real, tokens = _is_real(item), item.tokens.copy()
    kept = real & ((tokens["name"] <= np.uint64(highest)) | np.isin(tokens["name"], always))
    tokens["flags"][real & ~kept] |= np.uint32(TokenFlag.THINNED)
    axes = np.where(kept, item.axes, -1).astype(np.int32)
    stay = [np.unique(places[places >= 0]) for places in axes]
    for places, rows in zip(axes, stay, strict=True):
        places[places >= 0] = np.searchsorted(rows, places[places >= 0])
    specs, rows_left, top = [], [item.rows[:0]], [item.top[:0]]
    for index, spec in enumerate(item.layout.tensors if kept.any() else ()):
        rows = stay[spec.axis] if spec.axis != UNMAPPED else np.zeros(0, np.intp)
        specs.append(spec._replace(rows=len(rows)))
        rows_left.append(item.rows_of(index)[:, rows].reshape(-1))
        top += [item.top_of(index)[rows]] if spec.logits else []
    return replace(
        item,
        layout=Layout(item.layout.calls if specs else (), tuple(specs)),
        tokens=tokens,
        axes=axes,
        rows=np.concatenate(rows_left),
        top=np.concatenate(top),
        whole=b"",
    )
