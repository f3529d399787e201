"""Turns the tensors of a quantized checkpoint back into the weights that they stand for."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerdiff.tools.replay.recording import ReplayError

Shape = tuple[int, ...]
Read = Callable[[str], Tensor]

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4", "gptq", "awq")
_FLOAT4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of E2M1
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where AWQ puts each of eight columns in a word


class Quantized(NamedTuple):
    """One weight. `decode` reads its tensors by name, and returns float32."""

    name: str
    shape: Shape
    decode: Callable[[Read], Tensor]


class Scheme:
    """A checkpoint's `quantization_config`, which is empty if it has none."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self.is_quantized = config, bool(config)
        self._method = str(config.get("quant_method", "")).lower()
        self._groups = list((config.get("config_groups") or {}).values())
        layout = str(config.get("version", "gemm")).lower() if self._method == "awq" else "gemm"
        if config and (self._method not in _METHODS or layout != "gemm"):
            raise ReplayError(
                f'The checkpoint is quantized with "{self._method}", in a layout that the '
                f"reference cannot read. It reads {', '.join(_METHODS)}. Name the unquantized "
                "checkpoint with --model, and expect its weights to differ."
            )

    def weights(self, shapes: Mapping[str, Shape], read: Read) -> Iterator[Quantized]:
        """The quantized weights among the stored tensors."""
        for name, shape in shapes.items() if self._config else ():
            stem, _, last = name.rpartition(".")
            if last == "qweight":
                if self._method == "awq":
                    columns, decode = shape[0], partial(self._awq, stem)
                else:
                    columns = shape[0] * 32 // self._config["bits"]
                    decode = partial(self._gptq, stem, shapes)
                yield Quantized(f"{stem}.weight", (shapes[f"{stem}.scales"][1], columns), decode)
            elif last == "weight_packed" and f"{stem}.weight_shape" in shapes:
                full = tuple(read(f"{stem}.weight_shape").tolist())
                yield Quantized(f"{stem}.weight", full, partial(_packed, stem, shapes, full))
            elif last == "weight_packed" or (last == "weight" and f"{name}_scale_2" in shapes):
                full = (*shape[:-1], 2 * shape[-1])
                yield Quantized(f"{stem}.weight", full, partial(_nvfp4, stem, shapes, name))
            elif name.endswith("_blocks") and (base := name[:-7]) + "_scales" in shapes:
                full = (shape[0], 2 * shape[2] * shape[3], shape[1])
                yield Quantized(base, full, partial(_mxfp4, base))
            elif scale := next(
                (s for s in (f"{name}_scale_inv", f"{name}_scale") if s in shapes), 0
            ):
                yield Quantized(name, shape, partial(self._scaled, name, str(scale), shapes))

    @property
    def round_input(self) -> Callable[[Tensor], Tensor] | None:
        """What the engine does to a quantized layer's input, if it rounds that too."""
        kinds = [group.get("input_activations") for group in self._groups]
        if given := next(filter(None, kinds), None):
            if given.get("num_bits") == 4:
                return _round_to_float4
            return _round_to_float8 if given.get("type") == "float" else _round_to_int8
        return _round_to_float8 if self._method in ("fp8", "fbgemm_fp8") else None

    def _scaled(self, name: str, scale: str, shapes: Mapping[str, Shape], read: Read) -> Tensor:
        """Float8 or int8 codes, with a scale for the tensor, each row, group or block."""
        values, scales = read(name).float(), _as_scales(read(scale))
        blocks = (group["weights"].get("block_structure") for group in self._groups)
        block = self._config.get("weight_block_size") or next(filter(None, blocks), None)
        if f"{name}_zero_point" in shapes:
            values -= _spread(read(f"{name}_zero_point").float(), values.shape, block)
        return values.mul_(_spread(scales, values.shape, block))

    def _gptq(self, stem: str, shapes: Mapping[str, Shape], read: Read) -> Tensor:
        bits, scales = self._config["bits"], read(f"{stem}.scales").float()
        codes = _unpack(read(f"{stem}.qweight").T, bits)  # [out, in]
        zeros = _unpack(read(f"{stem}.qzeros"), bits)
        if self._config.get("checkpoint_format", "gptq") != "gptq_v2":
            zeros = (zeros + 1) % (1 << bits)  # the first format stores each zero point less one
        size = self._config.get("group_size", -1)
        groups = torch.arange(codes.shape[1]) // (size if size > 0 else codes.shape[1])
        if f"{stem}.g_idx" in shapes:
            groups = read(f"{stem}.g_idx").long()
        return codes.float().sub_(zeros.T[:, groups]).mul_(scales.T[:, groups])

    def _awq(self, stem: str, read: Read) -> Tensor:
        codes, zeros = (
            _unpack(read(f"{stem}.{part}"), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
            for part in ("qweight", "qzeros")
        )
        values = codes.float().unflatten(0, (len(zeros), -1))  # [groups, group size, out]
        values.sub_(zeros[:, None]).mul_(read(f"{stem}.scales")[:, None])
        weight: Tensor = values.flatten(0, 1).T
        return weight.contiguous()


def _packed(stem: str, shapes: Mapping[str, Shape], shape: Shape, read: Read) -> Tensor:
    """The integers of compressed-tensors, which are stored with half their range added."""
    words, scales = read(f"{stem}.weight_packed"), read(f"{stem}.weight_scale").float()
    bits = 32 * words.shape[-1] // shape[-1]
    values = _unpack(words, bits)[..., : shape[-1]].float()
    groups = torch.arange(shape[-1]) // -(-shape[-1] // scales.shape[-1])
    if f"{stem}.weight_g_idx" in shapes:
        groups = read(f"{stem}.weight_g_idx").long()
    if f"{stem}.weight_zero_point" in shapes:
        zeros = _unpack(read(f"{stem}.weight_zero_point").T, bits).T[: shape[0]]
        return values.sub_(zeros[..., groups]).mul_(scales[..., groups])
    return values.sub_(1 << (bits - 1)).mul_(scales[..., groups])


def _nvfp4(stem: str, shapes: Mapping[str, Shape], codes: str, read: Read) -> Tensor:
    values, scales = _float4(read(codes)), _as_scales(read(f"{stem}.weight_scale"))
    if f"{stem}.weight_global_scale" in shapes:
        scales = scales / read(f"{stem}.weight_global_scale")
    elif f"{stem}.weight_scale_2" in shapes:
        scales = scales * read(f"{stem}.weight_scale_2")
    return values.mul_(_spread(scales, values.shape))


def _mxfp4(name: str, read: Read) -> Tensor:
    """A stack of experts, stored as [experts, out, blocks, 16] and used as [experts, in, out]."""
    values = _float4(read(f"{name}_blocks")).mul_(_as_scales(read(f"{name}_scales"))[..., None])
    return values.flatten(2).transpose(1, 2).contiguous()


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Each word's codes, lowest bits first, along the last dimension."""
    if 8 % bits:
        raise ReplayError(f"The reference reads weights of 2, 4 or 8 bits, and these have {bits}.")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1, 1)
    return ((octets >> shifts) & ((1 << bits) - 1)).flatten(-2).short()


def _float4(packed: Tensor) -> Tensor:
    return torch.tensor([*_FLOAT4, *(-value for value in _FLOAT4)])[_unpack(packed, 4).int()]


def _as_scales(stored: Tensor) -> Tensor:
    """A scale that is stored as a byte is a biased power of two."""
    return torch.exp2(stored.float() - 127) if stored.dtype is torch.uint8 else stored.float()


def _spread(scales: Tensor, shape: torch.Size, block: list[int] | None = None) -> Tensor:
    """Repeat each scale over the weights that share it."""
    if scales.numel() == 1:
        return scales.reshape(())
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    for dim in (-1, -2):
        if 1 < scales.shape[dim] < shape[dim]:
            size = block[dim] if block else -(-shape[dim] // scales.shape[dim])
            scales = scales.index_select(dim, torch.arange(shape[dim]) // size)
    return scales


def _peaks(rows: Tensor) -> Tensor:
    return rows.float().abs().amax(-1, keepdim=True).clamp(min=1e-12)


def _round_to_float8(rows: Tensor) -> Tensor:
    scales = _peaks(rows) / torch.finfo(torch.float8_e4m3fn).max
    return ((rows / scales).to(torch.float8_e4m3fn).float() * scales).to(rows.dtype)


def _round_to_int8(rows: Tensor) -> Tensor:
    scales = _peaks(rows) / 127
    return ((rows / scales).round() * scales).to(rows.dtype)


def _round_to_float4(rows: Tensor) -> Tensor:
    groups, levels = rows.unflatten(-1, (-1, 16)), torch.tensor(_FLOAT4, device=rows.device)
    scales = _peaks(groups) / _FLOAT4[-1]
    nearest = levels[torch.bucketize(groups.abs() / scales, (levels[1:] + levels[:-1]) / 2)]
    return torch.flatten(nearest * scales * groups.sign(), -2).to(rows.dtype)
