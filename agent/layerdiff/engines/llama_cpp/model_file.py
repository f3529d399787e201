"""A GGUF file's settings and weights, as a Hugging Face checkpoint would hold them."""

import ctypes
import math
import re
import struct
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from layerdiff.engines.llama_cpp import INTERLEAVED, LIBRARY
from layerdiff.engines.llama_cpp.paths import Paths, role_of
from layerdiff_core.events import Fingerprint
from layerdiff_core.rows import ROW

Array = NDArray[Any]

_CONFIG = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}
_FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}  # in the kernel's order
_BYTES = 10  # the kernel's code for uint8
_SAMPLED_ROWS = 64
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class _Reader(gguf.GGUFReader):
    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Step over the tokenizer's long lists. Making an array of each item takes seconds."""
        if raw_type == gguf.GGUFValueType.ARRAY and self.byte_order == "I":
            octets = memoryview(self.data)  # type: ignore[arg-type]
            item, count = struct.unpack_from("=IQ", octets, orig_offs)
            scalar, at = self.gguf_scalar_to_np.get(item), orig_offs + 12
            if count > 1024 and (scalar or item == gguf.GGUFValueType.STRING):
                at += count * np.dtype(scalar).itemsize if scalar else 0
                for _ in range(0 if scalar else count):
                    at += 8 + struct.unpack_from("=Q", octets, at)[0]
                return at - orig_offs, [], [], []
        return super()._get_field_parts(orig_offs, raw_type)


class ModelFile:
    """Opening it reads no weight. A split model is opened by its first file."""

    def __init__(self, path: Path) -> None:
        self.files = [path]
        if split := _SPLIT.search(path.name):
            stem, count = path.name[: split.start()], split[1]
            numbers = range(1, int(count) + 1)
            self.files = [path.with_name(f"{stem}-{n:05}-of-{count}.gguf") for n in numbers]
        readers = [_Reader(each) for each in self.files]
        self._fields = readers[0].fields
        self.architecture = str(self._fields["general.architecture"].contents())
        self.has_chat_template = "tokenizer.chat_template" in self._fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.paths = Paths(self.architecture, self.tensors)

    def setting(self, key: str) -> Any:
        field = self._fields.get(f"{self.architecture}.{key}")
        value = field.contents() if field and field.types else None
        # Read a float32 as the shortest decimal that gives it, such as 1e-05.
        return float(str(np.float32(value))) if isinstance(value, float) else value

    @property
    def config(self) -> dict[str, Any]:
        values = {name: self.setting(key) for key, name in _CONFIG.items()}
        if base := self.setting("rope.freq_base"):
            values["rope_parameters"] = {"rope_theta": base}
        return {name: value for name, value in values.items() if value is not None}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(reversed(self.tensors[name].shape.tolist()))

    def is_quantized(self, name: str) -> bool:
        return self.tensors[name].tensor_type.name not in _FLOATS

    def read(self, name: str, rows: slice = slice(None)) -> Array:
        """As float32, and with what the converter did to it undone."""
        tensor = self.tensors[name]
        if len(self.shape(name)) > 1:
            values = gguf.dequantize(self._in_order(name)[rows], tensor.tensor_type)
        else:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            values = self._in_order(name, values)[rows]
        return np.asarray(values - 1 if self._is_shifted(name) else values, np.float32)

    def fingerprints(self) -> dict[str, Fingerprint]:
        found = {self.paths.weight(name): self._fingerprint(name) for name in self.tensors}
        if "output.weight" not in self.tensors and self.architecture != "bert":
            head, table = map(self.paths.weight, ("output.weight", "token_embd.weight"))
            found[head] = found[table]
        return found

    def _fingerprint(self, name: str) -> Fingerprint:
        """Dequantizing a large file takes minutes. So its bytes are hashed, and norms estimated."""
        kind, shape = self.tensors[name].tensor_type, list(self.shape(name))
        data = self.tensors[name].data
        if self.is_quantized(name):
            rows = data.reshape(-1, data.shape[-1])
            sample = gguf.dequantize(rows[:: max(len(rows) // _SAMPLED_ROWS, 1)], kind)
            norm = float(np.linalg.norm(np.nan_to_num(sample))) * math.sqrt(len(rows) / len(sample))
            digest = f"{_summarized(data, _BYTES, data.nbytes)['hash']:016x}"
            return Fingerprint(dtype=kind.name, shape=shape, hash=digest, norm=norm, buckets=[])
        if len(shape) == 1:
            row = _summarized(self.read(name), 0, shape[0])
        else:
            row = _summarized(
                self._in_order(name), list(_FLOATS).index(kind.name), math.prod(shape)
            )
        return Fingerprint(
            dtype=_FLOATS[kind.name],
            shape=shape,
            hash=f"{row['hash']:016x}",
            norm=float(row["norm"]),
            buckets=row["buckets"].tolist(),
            nonfinite=int(row["nan"] + row["posinf"] + row["neginf"]),
        )

    def _in_order(self, name: str, rows: Array | None = None) -> Array:
        """The tensor's rows in the checkpoint's order."""
        rows, role = self.tensors[name].data if rows is None else rows, role_of(name)
        if self.architecture not in INTERLEAVED or role not in ("attn_q", "attn_k"):
            return rows
        heads = self.setting("attention.head_count")
        heads = self.setting("attention.head_count_kv") or heads if role == "attn_k" else heads
        return rows.reshape(heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    def _is_shifted(self, name: str) -> bool:
        """Gemma's norms multiply by 1 + weight, and the converter adds the 1."""
        return self.architecture in ("gemma", "gemma2", "gemma3") and name.endswith("norm.weight")


def _summarized(values: Array, code: int, count: int) -> np.void:
    values, row = np.ascontiguousarray(values), np.zeros(1, ROW)
    _kernel()(values.ctypes.data, code, count, row.ctypes.data)
    summary: np.void = row[0]
    return summary


@cache
def _kernel() -> Any:
    function = ctypes.CDLL(str(LIBRARY)).layerdiff_summarize
    function.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_void_p]
    function.restype = None
    return function
