"""The tensors that a run kept whole."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from layerdiff_core.config.rules import Rules
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.format.frame import FrameKey
from layerdiff_core.format.whole import check_whole_tensors, whole_tensors
from layerdiff_core.models.api import WholeTensor
from layerdiff_core.records import UNMAPPED, Pass
from layerdiff_server.errors import NotFoundError
from layerdiff_server.store.runs.frames import StoredRun

_ID = re.compile(r"([0-9a-f]{32})-([0-9]{1,9})-([0-9]{1,9})-([0-9]{1,9})")  # stream-seq-pass-tensor
_DIRECTIONS: tuple[Literal["input", "output"], ...] = ("input", "output")


def list_tensors(source: StoredRun, rules: Rules | None) -> Iterator[WholeTensor]:
    """One entry for each slot. A tensor that passes between modules has one id under both."""
    for key in source.keys_with_whole_tensors():
        frame = decode_frame(source.read_frame(key))
        for place, item in enumerate(frame.passes):
            yield from _in_pass(item, f"{key.stream}-{key.seq}-{place}", frame.stream.rank, rules)


def tensor_file(source: StoredRun, tensor_id: str) -> bytes:
    """safetensors with "tensor" as [rows, width], and each row's token where that is known."""
    if match := _ID.fullmatch(tensor_id):
        seq, place, index = map(int, match.groups()[1:])
        for item in decode_frame(source.read_frame(FrameKey(match[1], seq))).passes[
            place : place + 1
        ]:
            if (values := whole_tensors(item).get(index)) is not None:
                spec = item.layout.tensors[index]
                metadata = {"format": "1", "dtype": spec.dtype, "shape": str(list(spec.shape))}
                arrays = {"tensor": values, **_row_tokens(item, index)}
                return bytes(safetensors.numpy.save(arrays, metadata))
    raise NotFoundError(
        f'Run "{source.run.name}" kept no tensor with that id. LAYERDIFF_FULL chooses what is kept.'
    )


def _in_pass(item: Pass, prefix: str, rank: int, rules: Rules | None) -> Iterator[WholeTensor]:
    kept = set(check_whole_tensors(item))
    for call in item.layout.calls if kept else ():
        if rules is not None and not rules.matches(call.module, call.cls):
            continue
        for direction, slots in zip(_DIRECTIONS, (call.inputs, call.outputs), strict=True):
            for slot, index in slots:
                if index in kept:
                    yield WholeTensor(
                        id=f"{prefix}-{index}",
                        module=call.module,
                        direction=direction,
                        slot=slot,
                        step=item.step,
                        rank=rank,
                        dtype=item.layout.tensors[index].dtype,
                        shape=list(item.layout.tensors[index].shape),
                        context={**item.context, **dict(call.context)},
                    )


def _row_tokens(item: Pass, index: int) -> dict[str, NDArray[Any]]:
    spec = item.layout.tensors[index]
    if spec.axis == UNMAPPED:
        return {}
    rows = item.axes[spec.axis]
    ids, positions = np.full(spec.rows, -1, np.int32), np.full(spec.rows, -1, np.int32)
    tokens = item.tokens[rows >= 0]
    ids[rows[rows >= 0]], positions[rows[rows >= 0]] = tokens["id"], tokens["position"]
    return {"token_ids": ids, "positions": positions}
