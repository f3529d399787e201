"""Reads and writes a pass's whole tensors without torch."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from layerdiff_core.errors import FrameError
from layerdiff_core.records import Pass

_PLAIN = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "u1",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip


def whole_tensors(item: Pass) -> dict[int, NDArray[Any]]:
    """By tensor index, as [rows, width]. bfloat16 and float8 are widened to float32."""
    return {
        index: decoded_values(entry["data"], entry["dtype"]).reshape(entry["shape"])
        for index, entry in _entries(item).items()
    }


def packed(matrices: Mapping[int, tuple[NDArray[Any], bool]]) -> bytes:
    """`Pass.whole`, from matrices by tensor index. One paired with True holds bfloat16's bits.

    The header is written here because safetensors' numpy writer has no bfloat16.
    """
    codes = {np.dtype(dtype): code for code, dtype in _PLAIN.items()} | {np.dtype(bool): "BOOL"}
    header, parts, start = {}, [], 0
    for index, (matrix, is_bfloat16) in matrices.items():
        matrix = matrix.astype(matrix.dtype.newbyteorder("<"), copy=False)
        code, span = "BF16" if is_bfloat16 else codes[matrix.dtype], [start, start + matrix.nbytes]
        header[index] = {"dtype": code, "shape": matrix.shape, "data_offsets": span}
        parts.append(matrix.tobytes())
        start += matrix.nbytes
    text = json.dumps(header).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *parts]) if parts else b""


def check_whole_tensors(item: Pass) -> list[int]:
    """The indices of the tensors kept whole. Raises `FrameError` if one could not be read."""
    return list(_entries(item))


def _entries(item: Pass) -> dict[int, dict[str, Any]]:
    if not item.whole:
        return {}
    try:
        entries = safetensors.deserialize(item.whole)
    except safetensors.SafetensorError as error:
        raise FrameError(f"A pass's whole tensors are damaged: {error}.") from None
    specs = {str(index): spec for index, spec in enumerate(item.layout.tensors)}
    tensors = {}
    for key, entry in entries:
        spec = specs.get(key)
        if spec is None or list(entry["shape"]) != [spec.rows, spec.width]:
            raise FrameError("A whole tensor does not fit the layout of its pass.")
        if entry["dtype"] not in (*_PLAIN, "BF16", "F8_E4M3", "F8_E5M2"):
            raise FrameError(f"A whole tensor has dtype {entry['dtype']}. Store it as float32.")
        tensors[int(key)] = entry
    return dict(sorted(tensors.items()))  # safetensors gives them in any order


def decoded_values(data: bytes, dtype: str) -> NDArray[Any]:
    if dtype in _PLAIN:
        return np.frombuffer(data, _PLAIN[dtype])
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return _float8_table(dtype)[np.frombuffer(data, np.uint8)]


@cache
def _float8_table(dtype: str) -> NDArray[np.float32]:
    codes = np.arange(256, dtype=np.uint16)
    if dtype == "F8_E5M2":  # the high byte of a float16
        with np.errstate(invalid="ignore"):
            return (codes << 8).view(np.float16).astype(np.float32)
    exponent, fraction = (codes >> 3) & 15, (codes & 7) / 8
    size = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7.0))
    size[(codes & 127) == 127] = np.nan
    return np.where(codes & 128, -size, size).astype(np.float32)
